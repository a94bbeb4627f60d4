"""From the shapes that people draw to upright boxes, and what to do about those that give none."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pipeline.annotations.parsing import number
from pipeline.core.records import TrueObject, Truth

Size = tuple[float, float]

#: Fractions of an image may pass its edge a little.
_LARGEST_FRACTION = 1.1


class LabelEntry(NamedTuple):
    """What a label file says about one image."""

    image: str
    truth: Truth | None  # None if it cannot be put as boxes
    skipped: str = ""  # one of the shapes that gave no box
    subset: str = ""  # a folder that the image may lie in


@dataclass
class Drawing:
    """Collects one image's shapes."""

    objects: list[TrueObject] = field(default_factory=list)
    mark: str = ""  # a shape with no area, such as a point, a line or a class for the whole image
    unknown: str = ""  # a shape that may be an object, but whose box or class cannot be told
    tagged: bool = False  # the whole image has a tag, which may be its class or just the weather

    def entry(
        self, image: str, size: Size | None, normalised: bool = False, model_labelled: bool = False
    ) -> LabelEntry:
        """Boxes that may lack an object would count true detections as false, so they are void.

        Marks beside boxes are most often their keypoints. Alone, they never mean "nothing here".
        """
        void = self.unknown or (self.mark and not self.objects)
        truth = None if void else Truth(tuple(self.objects), size, normalised, model_labelled)
        return LabelEntry(image, truth, self.unknown or self.mark)

    @property
    def fits_in_a_pixel(self) -> bool:
        return all(value <= _LARGEST_FRACTION for found in self.objects for value in found.box)


def in_fractions(drawings: Sequence[Drawing]) -> list[bool]:
    """Which of a file's drawings are in 0-1, for formats that do not say.

    Among drawings in pixels, one whose only box is `0, 0, 1, 1` is a slip of the mouse.
    """
    all_small = all(drawing.fits_in_a_pixel for drawing in drawings)
    return [
        bool(drawing.objects)
        and drawing.fits_in_a_pixel
        and (all_small or any(value % 1 for found in drawing.objects for value in found.box))
        for drawing in drawings
    ]


def size_of(width: Any, height: Any) -> Size | None:
    return None if {width, height} & {None, ""} else (number(width), number(height))


def around(points: Iterable[Sequence[Any]]) -> list[float]:
    """The box around points, or between two corners in any order."""
    xs, ys = zip(*((number(x), number(y)) for x, y in points), strict=True)
    return [min(xs), min(ys), max(xs), max(ys)]


def from_xywh(values: Iterable[Any]) -> list[float]:
    """A box that was dragged past its own edge has a negative size."""
    left, top, width, height = map(number, values)
    right, bottom = left + width, top + height
    return [min(left, right), min(top, bottom), max(left, right), max(top, bottom)]


def around_turned(box: Sequence[float], degrees: float, ellipse: bool = False) -> list[float]:
    """The upright box around a rectangle, or the ellipse within it, turned about its centre."""
    if not degrees:
        return list(box)
    left, top, right, bottom = box
    x, y, across, down = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    if ellipse:
        width, height = math.hypot(across * cos, down * sin), math.hypot(across * sin, down * cos)
    else:
        width, height = across * cos + down * sin, across * sin + down * cos
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def mark_if_only_tagged(drawings: Sequence[Drawing]) -> None:
    """In a file with no box at all, tags such as `dog` are the labels, and no image is empty."""
    if any(drawing.tagged for drawing in drawings) and not any(
        drawing.objects for drawing in drawings
    ):
        for drawing in drawings:
            drawing.mark = drawing.mark or "a class for the whole image"
