"""Random views of an image. A view's geometry needs no pixels, so its features can be cached."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from pipeline.core import boxes as box
from pipeline.core.boxes import Array
from pipeline.yolov1.assignment import CROWD, Objects

_GREY = 114
_LEAST_VISIBLE = 0.3  # of an object's area, for it to stay a target


class View(NamedTuple):
    window: tuple[float, float, float, float] = (0, 0, 1, 1)  # may pass the image's edges
    flip: bool = False
    colour: tuple[float, float, float] | None = None  # hue shift, saturation and value factors
    repeat_edges: bool = False


def tuned_view(random: np.random.Generator) -> View:
    """A zoom in or out, a little stretch, a flip, and mild colour changes."""
    sides = np.exp(random.uniform(np.log(0.55), np.log(1.5)) + random.uniform(-0.15, 0.15, 2))
    left, top = random.uniform(size=2) * (1 - sides)
    window = left, top, left + sides[0], top + sides[1]
    return View(window, random.random() < 0.5, _colour(random, hue=0.02, factor=1.3))


def paper_view(random: np.random.Generator) -> View:
    """As Darknet does it: each side moves by up to a fifth."""
    left, top, right, bottom = np.array([0, 0, 1, 1]) + random.uniform(-0.2, 0.2, 4)
    colour = _colour(random, hue=0.1, factor=1.5)
    return View((left, top, right, bottom), random.random() < 0.5, colour, repeat_edges=True)


def _colour(random: np.random.Generator, hue: float, factor: float) -> tuple[float, float, float]:
    saturation, value = factor ** random.uniform(-1, 1, 2)
    return random.uniform(-hue, hue), saturation, value


def view_objects(view: View, objects: Objects) -> Objects:
    """The objects that the view shows, in its own 0-1 coordinates."""
    left, top, right, bottom = view.window
    moved = (objects.boxes - (left, top, left, top)) / box.extent(right - left, bottom - top)
    shown = _cropped(np.array([0, 0, 1, 1]), objects._replace(boxes=moved))
    return shown._replace(boxes=box.mirror(shown.boxes, 0)) if view.flip else shown


def view_pixels(view: View, image: Image.Image, side: int) -> Array:
    """The view as uint8 [side, side, 3]."""
    window = np.array(view.window)
    inside = window.clip(0, 1)
    placed = (inside - np.tile(window[:2], 2)) / np.tile(window[2:] - window[:2], 2)
    left, top, right, bottom = (placed * side).round().astype(int).tolist()
    source = tuple(inside * box.extent(*image.size))
    image = image.resize((right - left, bottom - top), Image.Resampling.BILINEAR, source)
    if view.colour:
        hue, saturation, value = view.colour
        levels = np.arange(256)
        table = [(levels + round(hue * 256)) % 256, levels * saturation, levels * value]
        lookup = np.concatenate(table).clip(0, 255).astype(int).tolist()
        image = image.convert("HSV").point(lookup).convert("RGB")
    if view.repeat_edges:
        pixels = np.pad(
            np.asarray(image), ((top, side - bottom), (left, side - right), (0, 0)), "edge"
        )
    else:
        pixels = np.array(
            ImageOps.expand(image, (left, top, side - right, side - bottom), (_GREY,) * 3)
        )
    return np.ascontiguousarray(pixels[:, ::-1]) if view.flip else pixels


def mosaic(
    pixels: Array, objects: Sequence[Objects], random: np.random.Generator
) -> tuple[Array, list[Objects]]:
    """Cut views [N, side, side, 3] in four at a random point, and deal the pieces out anew."""
    count, side = pixels.shape[:2]
    pieces, mixed = quarters(side, random), pixels.copy()
    deal(mixed, pieces)

    def shown_in(image: int) -> Objects:
        parts = [
            _cropped(piece / side, objects[(image + shift) % count])
            for shift, piece in enumerate(pieces)
        ]
        return Objects(*map(np.concatenate, zip(*parts, strict=True)))

    return mixed, [shown_in(image) for image in range(count)]


def deal(views: Array, pieces: Iterable[Sequence[int]]) -> None:
    """In place, give each of views [N, side, side, ...] its nth piece from the view n places on."""
    for shift, (left, top, right, bottom) in enumerate(pieces):
        views[:, top:bottom, left:right] = np.roll(views[:, top:bottom, left:right], -shift, 0)


def quarters(side: int, random: np.random.Generator) -> Array:
    """A square cut in four somewhere near its middle, as integer boxes."""
    x, y = random.integers(side // 4, side - side // 4, 2).tolist()
    return np.array([(0, 0, x, y), (x, 0, side, y), (0, y, x, side), (x, y, side, side)])


def _cropped(window: Array, objects: Objects) -> Objects:
    """The objects that show in `window`, cut at its edges."""
    boxes = objects.boxes
    clipped = boxes.clip(np.tile(window[:2], 2), np.tile(window[2:], 2))
    # An object that fills most of the window is still there, however much of it is cut off.
    shown = box.area(clipped) > _LEAST_VISIBLE * box.area(boxes).clip(max=box.area(window))
    shown |= (objects.classes == CROWD) & (box.area(clipped) > 0)
    return objects._replace(boxes=clipped).only(shown)
