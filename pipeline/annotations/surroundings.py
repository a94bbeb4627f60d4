"""Label files that the usual layouts keep outside the folder of images."""

from pipeline.annotations.paths import IMAGE_FOLDERS
from pipeline.annotations.yolo import may_list_classes
from pipeline.core.kinds import suffix_of
from pipeline.storage import Entry, name_of, parent_of
from pipeline.storage.listing import Listing, list_if_allowed


def labels_around(listing: Listing) -> list[Entry]:
    """For an input such as `VOC2007/JPEGImages`, `images/val` or `coco/val2017`."""
    root, found = listing.root, []
    above = parent_of(root)
    for folder in dict.fromkeys((root, above)):
        if name_of(folder).lower() in IMAGE_FOLDERS:
            above, below = parent_of(folder), root.removeprefix(folder)
            for sibling in ("labels", "Labels", "Annotations", "annotations"):
                found += list_if_allowed(f"{above}/{sibling}{below}", recursive=True)
            found += list_if_allowed(f"{above}/ImageSets/Main")
            found += [e for e in list_if_allowed(above) if suffix_of(e.uri) in ("json", "txt")]
            break
    coco_name = f"instances_{name_of(root)}.json"
    found += [e for e in list_if_allowed(f"{above}/annotations") if name_of(e.uri) == coco_name]
    if any(suffix_of(entry.uri) == "txt" for entry in (*found, *listing.nearby)):
        found += class_lists_around(listing)
    return found


def class_lists_around(listing: Listing) -> list[Entry]:
    """Class lists at the input's top, or else in the nearest of the two folders above it."""
    folder = listing.root
    entries = [entry for entry in listing.nearby if parent_of(entry.uri) == folder]
    for _ in range(2):
        if any(may_list_classes(name_of(entry.uri)) for entry in entries):
            break
        folder = parent_of(folder)
        entries = list_if_allowed(folder)
    return [entry for entry in entries if may_list_classes(name_of(entry.uri))]
