"""What a file is likely to be, judged by its name."""

import re
from enum import Enum, auto

_IMAGE_SUFFIXES = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "mpo", "png", "webp", "tif", "tiff", "bmp", "gif"}
    | {"avif", "heic", "heif", "hif"}
)
_SHARD_NAME = re.compile(r"\.(tar(\.(gz|bz2|xz|zstd?))?|tgz|tbz2?|txz|zip|parquet)$", re.IGNORECASE)
_VIDEO_SUFFIXES = ("mp4", "m4v", "mov", "mkv", "avi", "webm")
_IN_SHARD = re.compile(
    rf"({_SHARD_NAME.pattern.removesuffix('$')}|\.(?:{'|'.join(_VIDEO_SUFFIXES)})(?=#\d+$))#",
    re.IGNORECASE,
)
_SUFFIX = re.compile(r"\.([A-Za-z][A-Za-z0-9_]{0,9}|7z|3gp)$")


class Kind(Enum):
    IMAGE = auto()
    SHARD = auto()
    VIDEO = auto()
    UNNAMED = auto()  # no extension: its first bytes decide
    OTHER = auto()

    @property
    def has_parts(self) -> bool:
        """Whether it holds many images, and is read in slices."""
        return self in (Kind.SHARD, Kind.VIDEO)


def suffix_of(path: str) -> str:
    """The final extension in lower case, or "" if there is none. `22.05` has none."""
    found = _SUFFIX.search(path[-11:])
    return found[1].lower() if found else ""


def without_suffix(path: str) -> str:
    suffix = suffix_of(path)
    return path[: -len(suffix) - 1] if suffix else path


def without_image_suffix(name: str) -> str:
    return without_suffix(name) if suffix_of(name) in _IMAGE_SUFFIXES else name


def as_path(image: str) -> str:
    """`a.tar#b.jpg` as `a.tar/b.jpg`: seen from outside, a shard or a video is a folder."""
    return _IN_SHARD.sub(r"\1/", image, count=1)


def kind_of(path: str) -> Kind:
    suffix = suffix_of(path)
    if suffix in _IMAGE_SUFFIXES:
        return Kind.IMAGE
    if suffix in _VIDEO_SUFFIXES:
        return Kind.VIDEO
    if not suffix:
        return Kind.UNNAMED
    return Kind.SHARD if _SHARD_NAME.search(path) else Kind.OTHER
