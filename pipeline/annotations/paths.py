"""How the usual data set layouts relate an image's path to its label's."""

import os
import re
import unicodedata
from collections.abc import Iterable

from pipeline.core.digest import fingerprint
from pipeline.core.kinds import as_path, without_image_suffix, without_suffix
from pipeline.core.names import printable

IMAGE_FOLDERS = ("images", "jpegimages")
_LAYOUT_FOLDERS = frozenset({*IMAGE_FOLDERS, "labels", "annotations", "data", "", ".", ".."})
_VALIDATION = ("val", "valid", "validation")
# Eight random digits in front, unless they read as a date or a counter.
_UPLOAD = re.compile(r"(?!20\d\d[01]\d[0-3]\d|0000)[0-9a-f]{8}(?:-|__)(.+)", re.DOTALL)
_MASK = re.compile(r"(^|/)Segmentation(Class|Object)(Aug|Raw)?/.*\.png$", re.IGNORECASE)
_CVAT_SUBSET = re.compile(r"(^|/)obj_([^/]+)_data/")

Anchor = tuple[str, ...]


def anchor_of(path: str) -> Anchor:
    """What is left of a path without its extension, letter case and layout folders.

    `train/images/a.jpg`, `images/train/A.JPG` and `train/labels/a` are all `("train", "a")`.
    """
    *folders, name = unicodedata.normalize("NFC", path).casefold().split("/")
    return (*(f for f in folders if f not in _LAYOUT_FOLDERS), without_image_suffix(name))


def is_segmentation_mask(path: str) -> bool:
    """The VOC kit keeps masks, which are labels and not photos, in folders of these names."""
    return bool(_MASK.search(path))


def export_stem(image: str) -> str:
    """An image's name in exports: readable, safe anywhere, and unique to where the image lies."""
    path = as_path(printable(image))
    stem = re.sub(r"[^A-Za-z0-9]+", "_", without_image_suffix(path.rpartition("/")[2])).strip("_")
    return f"{stem[:80] or 'image'}-{fingerprint(path)[:10]}"


def upload_name(path: str) -> str | None:
    """What is left of a name that Label Studio gave to an upload or a download, if it is one."""
    found = _UPLOAD.fullmatch(path.rpartition("/")[2])
    return found[1] if found else None


def as_uploaded(name: str) -> str:
    """A file's name as Label Studio rewrites it, in the form of an anchor's last part."""
    return re.sub(r"[^-\w.]", "", anchor_of(name)[-1].strip().replace(" ", "_"))


def places_of(image: str, subset: str, folder: str, named: bool) -> tuple[str, ...]:
    """Where an image may be that a label file in `folder` calls `image`, likeliest first.

    `subset` is a folder that it may lie in. Labels that the user `named` may fit an image in any
    folder, so its bare name is not enough for them.
    """
    places = [image, f"{subset}/{image}"] if subset else [image]
    parts = image.split("/")
    if parts[0] in ("", "..") or parts[0].endswith(":"):  # another machine's path: try its ends
        places += ["/".join(parts[start:]) for start in range(1, len(parts) - 1)]
    if not named:
        places.append(parts[-1])
    return tuple(f"{folder}/{place}" if folder else place for place in dict.fromkeys(places))


def places_beside(path: str, shard: str = "") -> tuple[str, ...]:
    """Where the image of a VOC or YOLO file may be. `shard` is a top folder to do without."""
    target = without_suffix(path)
    places = [target, target.removeprefix(f"{shard}/")] if shard else [target]
    if "obj_" in target:  # CVAT's YOLO export keeps each subset in a folder such as obj_Test_data
        places += [_CVAT_SUBSET.sub(form, p) for p in places for form in (r"\1\2/", r"\1")]
    return tuple(dict.fromkeys(places))


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def shared_folder(paths: Iterable[str]) -> str:
    """The deepest folder that all the paths lie under, without its final slash."""
    return folder_of(os.path.commonprefix(list(paths)))  # noqa: RUF071 (commonpath mangles s3://)


def ancestors_of(path: str) -> list[str]:
    """Each folder above `path`, nearest first, ending with ""."""
    parts = path.split("/")
    return ["/".join(parts[:depth]) for depth in range(len(parts) - 1, -1, -1)]


def spellings_of(split: str) -> tuple[str, ...]:
    """A split's names in lower case, its own first."""
    name = split.lower()
    return tuple(dict.fromkeys((name, *_VALIDATION))) if name in _VALIDATION else (name,)


def names_split(name: str, split: str) -> bool:
    """Whether a folder or file is named for a split: `val`, `valid`, `instances_val2017.json`."""
    spellings = map(re.escape, spellings_of(split))
    return bool(re.search(rf"(?<![a-z0-9])({'|'.join(spellings)})\d*(?![a-z0-9])", name, re.I))
