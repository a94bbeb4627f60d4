"""How the usual data set layouts relate an image's path to its label's."""

import re
import unicodedata

from pipeline.core.digest import fingerprint
from pipeline.core.kinds import as_path, without_image_suffix

IMAGE_FOLDERS = ("images", "jpegimages")
_LAYOUT_FOLDERS = frozenset({*IMAGE_FOLDERS, "labels", "annotations", "data", "", ".", ".."})
_VALIDATION = ("val", "valid", "validation")

Anchor = tuple[str, ...]


def anchor_of(path: str) -> Anchor:
    """What is left of a path without its extension, letter case and layout folders.

    `train/images/a.jpg`, `images/train/A.JPG` and `train/labels/a` are all `("train", "a")`.
    """
    *folders, name = unicodedata.normalize("NFC", path).casefold().split("/")
    return (*(f for f in folders if f not in _LAYOUT_FOLDERS), without_image_suffix(name))


def export_stem(image: str) -> str:
    """An image's name in exports: readable, safe anywhere, and unique to where the image lies."""
    path = as_path(image)
    stem = re.sub(r"[^A-Za-z0-9]+", "_", without_image_suffix(path.rpartition("/")[2])).strip("_")
    return f"{stem[:80] or 'image'}-{fingerprint(path)[:10]}"


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def ancestors_of(path: str) -> list[str]:
    """Each folder above `path`, nearest first, ending with ""."""
    parts = path.split("/")
    return ["/".join(parts[:depth]) for depth in range(len(parts) - 1, -1, -1)]


def names_split(name: str, split: str) -> bool:
    """Whether a folder or file is named for a split: `val`, `valid`, `instances_val2017.json`."""
    spellings = _VALIDATION if split.lower() in _VALIDATION else (re.escape(split),)
    return bool(re.search(rf"(?<![a-z0-9])({'|'.join(spellings)})\d*(?![a-z0-9])", name, re.I))
