"""Label files that the usual layouts keep outside the folder of images."""

from pipeline.annotations.csv_boxes import is_class_table
from pipeline.annotations.data_sets import TABLE_SUFFIXES
from pipeline.annotations.paths import IMAGE_FOLDERS
from pipeline.annotations.yolo import may_list_classes
from pipeline.core.kinds import suffix_of
from pipeline.storage import Entry, name_of, parent_of
from pipeline.storage.listing import Listing, list_if_allowed

_BESIDE_IMAGES = ("json", "txt", "xml", *TABLE_SUFFIXES)


def labels_around(listing: Listing) -> list[Entry]:
    """For an input such as `VOC2007/JPEGImages`, `images/val`, `data` or `coco/val2017`."""
    root, found = listing.root, []
    above = parent_of(root)
    for folder in dict.fromkeys((root, above)):
        if name_of(folder).lower() in IMAGE_FOLDERS:
            above, below = parent_of(folder), root.removeprefix(folder)
            for sibling in ("labels", "Labels", "Annotations", "annotations"):
                found += list_if_allowed(f"{above}/{sibling}{below}", recursive=True)
            found += list_if_allowed(f"{above}/ImageSets/Main")
            found += [e for e in list_if_allowed(above) if suffix_of(e.uri) in _BESIDE_IMAGES]
            break
    if name_of(root) == "data":  # FiftyOne's name for its images, and many people's for anything
        beside = list_if_allowed(above)
        found += [e for e in beside if name_of(e.uri) in ("labels.json", "labels.xml", "obj.names")]
        found += list_if_allowed(f"{above}/labels")
        found += [e for e in list_if_allowed(f"{above}/metadata") if is_class_table(name_of(e.uri))]
    coco_name = f"instances_{name_of(root)}.json".lower()
    coco_files = list_if_allowed(f"{above}/annotations")
    found += [entry for entry in coco_files if name_of(entry.uri).lower() == coco_name]
    if any(suffix_of(entry.uri) in ("txt", "jsonl") for entry in (*found, *listing.nearby)):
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
