"""The picture files of an export: upright copies, drawn copies and crops."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pipeline.annotations.paths import export_stem
from pipeline.core.pictures import decode, open_image
from pipeline.core.provenance import encode_copy, original_hash
from pipeline.report.colours import Palette
from pipeline.report.drawing import paint_detections
from pipeline.results.reading import LabelledImage


class PictureFile(NamedTuple):
    name: str
    data: bytes


def upright_copy(image: LabelledImage, data: bytes) -> PictureFile:
    """The file as it is, unless it is rotated or in a rare format: tools disagree about those."""
    header, geometry = open_image(data)
    suffix = {"JPEG": "jpg", "PNG": "png"}.get(header.format or "")
    if not suffix or geometry.orientation != 1 or header.mode not in ("RGB", "L"):
        data, suffix = encode_copy(decode(data)[0], original_hash(data))
    return PictureFile(f"{export_stem(image.row['image'])}.{suffix}", data)


def drawn_copy(image: LabelledImage, data: bytes, palette: Palette) -> PictureFile:
    photo, _ = decode(data)
    paint_detections(photo, image.labels, image.scores, image.boxes, palette)
    data, suffix = encode_copy(photo, original_hash(data))
    return PictureFile(f"{export_stem(image.row['image'])}.{suffix}", data)


def crops(image: LabelledImage, data: bytes, folders: Mapping[str, str]) -> list[PictureFile]:
    """A file for each box, of every pixel that the box touches."""
    (photo, _), original, files = decode(data), original_hash(data), list[PictureFile]()
    stem = export_stem(image.row["image"])
    for label, (x_min, y_min, x_max, y_max) in zip(image.labels, image.boxes, strict=True):
        left, right = _span(x_min, x_max, photo.width)
        top, bottom = _span(y_min, y_max, photo.height)
        crop, suffix = encode_copy(photo.crop((left, top, right, bottom)), original)
        files.append(PictureFile(f"{folders[label]}/{stem}-{len(files) + 1}.{suffix}", crop))
    return files


def class_folders(classes: Iterable[str]) -> dict[str, str]:
    """A folder name for each class that is safe, and unique even where letter case is ignored."""
    folders, taken = {}, set()
    for name in classes:
        folder = plain = re.sub(r"[^\w -]+", "_", name)[:60].strip(" -_") or "class"
        number = 1
        while folder.casefold() in taken:
            folder = f"{plain}-{(number := number + 1)}"
        taken.add(folder.casefold())
        folders[name] = folder
    return folders


def _span(low: float, high: float, size: int) -> tuple[int, int]:
    start = min(max(math.floor(low), 0), size - 1)
    return start, max(min(math.ceil(high), size), start + 1)
