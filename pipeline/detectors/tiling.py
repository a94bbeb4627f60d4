"""`--tile`: running any detector on a picture's overlapping tiles as well as on all of it."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np
from PIL import Image

from pipeline.core.boxes import Array
from pipeline.core.errors import ImageError, UsageError
from pipeline.core.pictures import DecodedPicture, Geometry, Picture
from pipeline.core.records import Detections, Prediction
from pipeline.core.threads import chunks
from pipeline.core.tiles import tile_windows
from pipeline.detectors import Detector, Device, Model, Portable, Precision
from pipeline.detectors.merging import VOTING_SCORE, merge_views
from pipeline.detectors.selection import keep_classes
from pipeline.detectors.wrapper import ModelWrapper, innermost

SMALLEST_TILE = 64
_VIEWS_AT_ONCE = {"cpu": 16, "cuda": 64}  # for each thread, and for one batch
_PIXELS_AT_ONCE = 50_000_000  # or very large tiles would keep gigabytes of pictures decoded


def with_tiles(model: Model, tile: int) -> Model:
    """`model` with tiles of this many pixels in place of any that it has. 0 means none."""
    if not isinstance(tile, int) or (tile and tile < SMALLEST_TILE):
        raise UsageError(
            f"--tile is {tile!r}. Give a tile's side in pixels, at least {SMALLEST_TILE}, "
            "or 0 for no tiles."
        )
    if tile == tile_of(model):
        return model
    network = innermost(model)
    return keep_classes(TiledModel(network, tile) if tile else network, model.classes)


def tile_of(model: Model) -> int:
    """The side of the model's tiles, or 0."""
    if isinstance(model, TiledModel):
        return model.tile
    return tile_of(model.model) if isinstance(model, ModelWrapper) else 0


@dataclass(frozen=True)
class TiledModel(ModelWrapper):
    tile: int

    @property
    def id(self) -> str:
        return f"{self.model.id}-tile{self.tile}"

    def portable(self) -> Portable:
        return replace(self.model.portable(), tile=self.tile)

    def open(self, device: Device, precision: Precision, threads: int) -> Detector:
        at_once = _VIEWS_AT_ONCE[device] * (threads if device == "cpu" else 1)
        at_once = max(threads, min(at_once, _PIXELS_AT_ONCE // self.tile**2))
        return TiledDetector(self.model.open(device, precision, threads), self.tile, at_once)


@dataclass(frozen=True)
class _Crop(Picture):
    """Cut out only when a runner's thread asks for it."""

    image: Image.Image
    window: tuple[int, int, int, int]

    @property
    def encoded(self) -> None:
        return None

    def decode(self, at_least: int | None = None) -> tuple[Image.Image, Geometry]:
        return DecodedPicture(self.image.crop(self.window)).decode(at_least)


@dataclass(frozen=True)
class _Whole(Picture):
    """Shrunk first by a whole factor, which is several times faster than resampling it all."""

    image: Image.Image

    @property
    def encoded(self) -> None:
        return None

    def decode(self, at_least: int | None = None) -> tuple[Image.Image, Geometry]:
        factor = min(self.image.size) // at_least if at_least else 1
        return self.image.reduce(factor) if factor > 1 else self.image, Geometry(*self.image.size)


class TiledDetector:
    """The caller's thread decodes and merges, while the detector's own threads run the views."""

    def __init__(self, detector: Detector, tile: int, views_at_once: int) -> None:
        self._detector, self._tile, self._views_at_once = detector, tile, views_at_once

    def predict(
        self, pictures: Sequence[Picture], floor: float
    ) -> Iterator[Prediction | ImageError]:
        layouts: deque[tuple[Geometry, Array] | ImageError] = deque()

        def views() -> Iterator[Picture]:
            for picture in pictures:
                try:
                    image, geometry = picture.decode()
                except ImageError as error:
                    layouts.append(error)
                    continue
                tiles = tile_windows(*image.size, self._tile)
                tiles = tiles[: 0 if len(tiles) == 1 else None]  # a lone tile is the whole picture
                layouts.append((geometry, np.vstack([(0, 0, *image.size), tiles])))
                yield _Whole(image)
                yield from (_Crop(image, tuple(window)) for window in tiles.tolist())

        answers = self._run(views(), min(floor, VOTING_SCORE))
        waiting: list[Detections] = []
        for _ in pictures:
            if not layouts:  # asking for an answer is what decodes the next pictures
                waiting += islice(answers, 1)
            layout = layouts.popleft()
            if isinstance(layout, ImageError):
                yield layout
                continue
            geometry, windows = layout
            found, waiting = [*waiting, *islice(answers, len(windows) - len(waiting))], []
            yield Prediction(geometry, merge_views(found, windows, floor))

    def _run(self, views: Iterator[Picture], floor: float) -> Iterator[Detections]:
        """Each group of views is handed over before the last one's answers are read."""
        running: deque[Iterator[Prediction | ImageError]] = deque()
        for group in chunks(views, self._views_at_once):
            running.append(self._detector.predict(group, floor))
            if len(running) > 1:
                yield from map(_detections, running.popleft())
        yield from map(_detections, chain.from_iterable(running))


def _detections(result: Prediction | ImageError) -> Detections:
    if isinstance(result, ImageError):
        raise result  # a view is already decoded, so its bytes cannot be at fault
    return result.detections
