"""A data set's own train, val and test lists."""

import re
from collections.abc import Mapping, Sequence

from pipeline.annotations.discovery import Candidate, read_limited
from pipeline.annotations.parsing import lines_of
from pipeline.annotations.paths import anchor_of, folder_of, names_split
from pipeline.annotations.yolo import parse_dataset_yaml
from pipeline.core.errors import UsageError
from pipeline.core.kinds import suffix_of, without_suffix
from pipeline.core.limits import MAX_DATASET_LABEL_BYTES, MAX_IMAGE_LABEL_BYTES
from pipeline.storage import name_of
from pipeline.storage.archives import Member


def images_in_split(
    split: str,
    images: Mapping[str, str],
    files: Mapping[str, Member],
    prefix: str,
    labels: Mapping[str, Candidate],
) -> set[str]:
    """The paths in a split. `images` maps each full path to the part below the input."""
    chosen: set[str] = set()
    for name in _names_in_yaml(split, files, prefix) or [split]:
        chosen |= (
            _listed(name, images, files, prefix)
            or {path for path, short in images.items() if _in_folder(short, name)}
            or {
                path
                for path, label in labels.items()
                if suffix_of(label.origin) == "json" and names_split(name_of(label.origin), name)
            }
        )
    return chosen


def no_such_split(split: str, where: str) -> UsageError:
    return UsageError(
        f"{where} has no split called {split}. A split is a list such as "
        f"ImageSets/Main/{split}.txt, or a folder, shard or COCO file named for it."
    )


def _in_folder(path: str, split: str) -> bool:
    # The whole name must match: a data set called "train-photos" has a test split too.
    folders = path.split("/")[:-1]
    return any(names_split(f, split) for f in folders if f.isalnum() or f == split)


def _names_in_yaml(split: str, files: Mapping[str, Member], prefix: str) -> list[str]:
    """A data.yaml's paths are those of its author's machine, so only their ends are used."""
    names: list[str] = []
    for path, member in files.items():
        if suffix_of(path) in ("yaml", "yml"):
            where = prefix + path
            data = read_limited(member, where, MAX_IMAGE_LABEL_BYTES)
            places = parse_dataset_yaml(data, where).get(split, [])
            for place in [places] if isinstance(places, str) else places:
                if isinstance(place, str):
                    names += anchor_of(place.replace("\\", "/").removesuffix(".txt") + "/")[-2:-1]
    return names


def _listed(
    split: str, images: Mapping[str, str], files: Mapping[str, Member], prefix: str
) -> set[str]:
    chosen = set()
    for path in _list_files(split, list(files)):
        where = prefix + path
        data = read_limited(files[path], where, MAX_DATASET_LABEL_BYTES)
        # VOC's per-class lists follow each name with 1, 0 or -1.
        lines = (re.sub(r"\s+(-1|0|1)$", "", line) for _, line in lines_of(data, where))
        listed = {anchor_of(line.replace("\\", "/")) for line in lines}
        endings = {anchor[start:] for anchor in listed for start in range(len(anchor))}
        data_set = re.sub(r"(^|/)imagesets(/main)?$", "", folder_of(path), flags=re.IGNORECASE)
        depth = len(anchor_of(data_set + "/")) - 1
        for image in images:
            if image.startswith(data_set + "/") or not data_set:
                anchor = anchor_of(image)[depth:]
                if anchor in endings or any(anchor[i:] in listed for i in range(len(anchor))):
                    chosen.add(image)
    return chosen


def _list_files(split: str, paths: Sequence[str]) -> list[str]:
    lists = [
        path
        for path in paths
        if suffix_of(path) == "txt" and without_suffix(name_of(path)).lower() == split.lower()
    ]
    # VOC also keeps lists of the same names for its other challenges.
    return [path for path in lists if "imagesets/main/" in path.lower()] or lists
