"""A data set's own train, val and test lists."""

import re
from collections.abc import Iterable, Mapping, Sequence

from pipeline.annotations.candidates import Candidate, read_limited
from pipeline.annotations.data_yaml import Layout
from pipeline.annotations.parsing import lines_of
from pipeline.annotations.paths import anchor_of, folder_of, names_split, spellings_of
from pipeline.annotations.yolo import parse_dataset_yaml
from pipeline.core.errors import UsageError
from pipeline.core.kinds import suffix_of
from pipeline.core.limits import MAX_DATASET_LABEL_BYTES, MAX_IMAGE_LABEL_BYTES
from pipeline.core.records import Truth
from pipeline.storage import name_of
from pipeline.storage.archives import Member

_VOC_LISTS = re.compile(r"(^|/)imagesets(/main)?$", re.IGNORECASE)


def images_in_splits(
    splits: Sequence[str],
    images: Mapping[str, str],
    files: Mapping[str, Member],
    prefix: str,
    labels: Mapping[str, Candidate],
) -> set[str]:
    """The paths in any of the splits, or all if none is given.

    `images` maps each full path to the part below the input.
    """
    if not splits:
        return set(images)
    return set().union(*(_in_split(split, images, files, prefix, labels) for split in splits))


def _in_split(
    split: str,
    images: Mapping[str, str],
    files: Mapping[str, Member],
    prefix: str,
    labels: Mapping[str, Candidate],
) -> set[str]:
    return (
        _in_yaml(split, images, files, prefix)
        or _listed(_list_files(split, list(files)), images, files, prefix)
        or {path for path, short in images.items() if _in_folder(short, split)}
        or {
            path
            for path, found in labels.items()
            if isinstance(found.label, Truth) and names_split(name_of(found.origin), split)
        }
    )


def no_such_split(split: str, where: str) -> UsageError:
    return UsageError(
        f"{where} has no split called {split}. A split is a list such as "
        f"ImageSets/Main/{split}.txt, or a folder, shard or label file named for it."
    )


def _in_folder(path: str, split: str) -> bool:
    # The whole name must match: a data set called "train-photos" has a test split too.
    folders = path.split("/")[:-1]
    folders = [re.sub(r"^obj_(.+)_data$", r"\1", folder) for folder in folders]  # CVAT's
    return any(names_split(f, split) for f in folders if f.isalnum() or f == split)


def _in_yaml(
    split: str, images: Mapping[str, str], files: Mapping[str, Member], prefix: str
) -> set[str]:
    chosen: set[str] = set()
    for path in (path for path in files if suffix_of(path) in ("yaml", "yml")):
        data = read_limited(files[path], prefix + path, MAX_IMAGE_LABEL_BYTES)
        layout = Layout.of(parse_dataset_yaml(data, prefix + path))
        for place in layout.places_of(split):
            found = layout.find(place, folder_of(path), files if _is_list(place) else images)
            if _is_list(place):
                found = _listed(found, images, files, prefix, folder_of(path))
            chosen |= found
    return chosen


def _is_list(place: str) -> bool:
    return suffix_of(place) == "txt"


def _listed(
    lists: Iterable[str],
    images: Mapping[str, str],
    files: Mapping[str, Member],
    prefix: str,
    top: str | None = None,
) -> set[str]:
    """The images that lists name, within the data set's `top` folder: by default, each list's."""
    chosen = set()
    for path in lists:
        where = prefix + path
        data = read_limited(files[path], where, MAX_DATASET_LABEL_BYTES)
        # VOC's per-class lists follow each name with 1, 0 or -1.
        lines = (re.sub(r"\s+(-1|0|1)$", "", line) for _, line in lines_of(data, where))
        listed = {anchor_of(line.replace("\\", "/")) for line in lines}
        endings = {anchor[start:] for anchor in listed for start in range(len(anchor))}
        data_set = _VOC_LISTS.sub("", folder_of(path)) if top is None else top
        depth = len(anchor_of(data_set + "/")) - 1
        for image in images:
            if image.startswith(data_set + "/") or not data_set:
                anchor = anchor_of(image)[depth:]
                if anchor in endings or any(anchor[i:] in listed for i in range(len(anchor))):
                    chosen.add(image)
    return chosen


def _list_files(split: str, paths: Sequence[str]) -> list[str]:
    texts = [path for path in paths if _is_list(path)]
    called = ([p for p in texts if name_of(p).lower() == f"{n}.txt"] for n in spellings_of(split))
    lists = next(filter(None, called), [])
    # VOC also keeps lists of the same names for its other challenges.
    return [path for path in lists if "imagesets/main/" in path.lower()] or lists
