"""Boxes drawn on a photo."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from pipeline.core.pictures import decode
from pipeline.report.colours import Palette, ink_on

_CAPTIONS_SHARE = 0.08  # of the photo, at most; the legend names the rest
_LONGEST_TEXT = 40

Rectangle = tuple[float, float, float, float]


class Mark(NamedTuple):
    box: Sequence[float]  # pixels of the upright original
    text: str
    colour: str
    dashed: bool = False  # a true box, among detections


def detection_marks(
    labels: Iterable[str],
    scores: Iterable[float],
    boxes: Iterable[Sequence[float]],
    colours: Mapping[str, str] | None = None,
) -> list[Mark]:
    labels = list(labels)
    colours = colours or Palette(labels).colours(labels)
    return [
        Mark(box, f"{label} {score:.2f}", colours[label])
        for label, score, box in zip(labels, scores, boxes, strict=True)
    ]


def draw(data: bytes, marks: Sequence[Mark], height: int = 320) -> Image.Image:
    """The encoded photo at `height` pixels, with its marks."""
    photo, geometry = decode(data, at_least=height)
    scale = min(height / geometry.height, 4 * height / geometry.width)
    size = max(1, round(geometry.width * scale)), max(1, round(geometry.height * scale))
    photo = photo.resize(size)
    paint(photo, marks, scale)
    return photo


def paint_detections(
    photo: Image.Image,
    labels: Sequence[str],
    scores: Iterable[float],
    boxes: Iterable[Sequence[float]],
    palette: Palette,
) -> None:
    """Draw on a full-size photo, with a legend unless captions say it all."""
    colours = palette.colours(labels)
    captions = paint(photo, detection_marks(labels, scores, boxes, colours))
    if len(colours) > 1 or captions < len(labels):
        _paint_legend(photo, colours)


def paint(photo: Image.Image, marks: Sequence[Mark], scale: float = 1) -> int:
    """Draw on the photo itself, the first mark on top. Returns how many captions found room."""
    pen, font = ImageDraw.Draw(photo), _font(photo)
    width = max(2, round(font.size / 6))
    corners = [_scaled(mark.box, scale) for mark in marks]
    for mark, box in reversed(list(zip(marks, corners, strict=True))):
        if mark.dashed:
            _dashed(pen, box, mark.colour, width)
        else:
            pen.rectangle(box, outline=mark.colour, width=width)

    placed: list[Rectangle] = []
    room = _CAPTIONS_SHARE * photo.width * photo.height
    for mark, box in zip(marks, corners, strict=True):
        wide, tall = _tag_size(mark.text, font)
        x = max(0, min(box[0], photo.width - wide))
        y = min(box[3], photo.height - tall) if mark.dashed else box[1] - tall
        tag = x, max(0, y), x + wide, max(0, y) + tall
        if not any(_overlap(tag, other) for other in placed):
            if (room := room - wide * tall) < 0 and placed:
                break
            _tag(pen, tag, mark.text, mark.colour, font)
            placed.append(tag)
    return len(placed)


def _paint_legend(photo: Image.Image, colours: Mapping[str, str]) -> None:
    """In rows from the bottom left corner, over no more than a quarter of the photo."""
    pen, font = ImageDraw.Draw(photo), _font(photo)
    x, bottom = 0.0, float(photo.height)
    for name, colour in colours.items():
        wide, tall = _tag_size(name, font)
        if x and x + wide > photo.width:
            x, bottom = 0, bottom - tall
        if bottom - tall < 0.75 * photo.height:
            return
        _tag(pen, (x, bottom - tall, x + wide, bottom), name, colour, font)
        x += wide


def _font(photo: Image.Image) -> ImageFont.FreeTypeFont:
    size = max(12, min(max(photo.size) // 55, min(photo.size) // 12))
    return ImageFont.load_default(size)  # type: ignore[return-value]


def _scaled(box: Sequence[float], scale: float) -> Rectangle:
    left, top, right, bottom = (float(value) * scale for value in box)
    return left, top, max(left, right - 1), max(top, bottom - 1)


def _dashed(pen: ImageDraw.ImageDraw, box: Rectangle, colour: str, width: int) -> None:
    """Dashes on black, so that they show on any photo."""
    left, top, right, bottom = map(round, box)
    pen.rectangle((left, top, right, bottom), outline="black", width=width)
    dash, inset = 4 * width, width - 1
    for x in range(left, right, 2 * dash):
        for y in (top, bottom - inset):
            pen.rectangle((x, y, min(x + dash, right), y + inset), colour)
    for y in range(top, bottom, 2 * dash):
        for x in (left, right - inset):
            pen.rectangle((x, y, x + inset, min(y + dash, bottom)), colour)


def _one_line(text: str) -> str:
    return " ".join(text.split())[:_LONGEST_TEXT]


def _tag_size(text: str, font: ImageFont.FreeTypeFont) -> tuple[float, float]:
    return font.getlength(_one_line(text)) + font.size / 2, 1.3 * font.size


def _tag(
    pen: ImageDraw.ImageDraw, at: Rectangle, text: str, colour: str, font: ImageFont.FreeTypeFont
) -> None:
    pen.rectangle(at, colour)
    middle = (at[0] + at[2]) / 2, (at[1] + at[3]) / 2
    pen.text(middle, _one_line(text), ink_on(colour), font, anchor="mm")


def _overlap(a: Rectangle, b: Rectangle) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]
