"""Boxes drawn on a photo."""

import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from pipeline.core.pictures import decode

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#e69f00", "#56b4e9", "#00c08b", "#f0e442", "#ff7f45", "#e08fbc", "#ffffff")
_MOST_CAPTIONS = 8  # more would hide the photo


class Mark(NamedTuple):
    box: Sequence[float]  # pixels of the upright original
    text: str
    colour: str


def detection_marks(
    labels: Iterable[str], scores: Iterable[float], boxes: Iterable[Sequence[float]]
) -> list[Mark]:
    return [
        Mark(box, f"{label} {score:.2f}", _COLOURS[zlib.crc32(label.encode()) % len(_COLOURS)])
        for label, score, box in zip(labels, scores, boxes, strict=True)
    ]


def draw(data: bytes, marks: Sequence[Mark], height: int = 320) -> Image.Image:
    """The photo at `height` pixels. The first mark ends up on top."""
    photo, geometry = decode(data, at_least=height)
    scale = min(height / geometry.height, 4 * height / geometry.width)
    photo = photo.resize(
        (max(1, round(geometry.width * scale)), max(1, round(geometry.height * scale)))
    )
    pen, font = ImageDraw.Draw(photo), ImageFont.load_default(max(12, height // 24))
    for mark in reversed(marks):
        left, top, right, bottom = (value * scale for value in mark.box)
        pen.rectangle(
            (left, top, max(left, right - 1), max(top, bottom - 1)), outline=mark.colour, width=2
        )
    for mark in reversed(marks[:_MOST_CAPTIONS]):
        left, top = mark.box[0] * scale, mark.box[1] * scale
        text = " ".join(mark.text.split())[:40]
        _, _, wide, tall = pen.textbbox((0, 0), text, font)
        x, y = max(0, min(left, photo.width - wide - 6)), max(0, top - tall - 3)
        pen.rectangle((x, y, x + wide + 6, y + tall + 3), fill=mark.colour)
        pen.text((x + 3, y), text, "black", font)
    return photo
