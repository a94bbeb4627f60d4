"""Keeping only some of a model's classes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipeline.core.classes import require_classes
from pipeline.core.digest import fingerprint
from pipeline.core.errors import ImageError
from pipeline.core.pictures import Picture
from pipeline.core.records import Detections, Prediction
from pipeline.detectors import Detector, Device, Model, Portable, Precision
from pipeline.detectors.wrapper import ModelWrapper


def keep_classes(model: Model, names: str | Sequence[str]) -> Model:
    """`model` with only these classes, in its own order and spelling."""
    wanted = require_classes(names, model.classes, model.id)
    kept = tuple(name for name in model.classes if name in wanted)
    whole = unselected(model)
    return whole if kept == whole.classes else SomeClasses(whole, kept)


def unselected(model: Model) -> Model:
    """The model as it was before `keep_classes`. Its thresholds hold for any of its classes."""
    return model.model if isinstance(model, SomeClasses) else model


@dataclass(frozen=True)
class SomeClasses(ModelWrapper):
    kept: tuple[str, ...]

    @property
    def id(self) -> str:
        return f"{self.model.id}-only-{fingerprint(self.kept)[:8]}"

    @property
    def classes(self) -> tuple[str, ...]:
        return self.kept

    def portable(self) -> Portable:
        return replace(self.model.portable(), classes=self.kept)

    def open(self, device: Device, precision: Precision, threads: int) -> Detector:
        places = [self.kept.index(name) if name in self.kept else -1 for name in self.model.classes]
        return _Filter(self.model.open(device, precision, threads), places)


class _Filter:
    def __init__(self, detector: Detector, places: Sequence[int]) -> None:
        """`places` gives each class its index among those kept, or -1."""
        self._detector, self._places = detector, np.array(places)

    def predict(
        self, pictures: Sequence[Picture], floor: float
    ) -> Iterator[Prediction | ImageError]:
        return map(self._filtered, self._detector.predict(pictures, floor))

    def _filtered(self, result: Prediction | ImageError) -> Prediction | ImageError:
        if isinstance(result, ImageError):
            return result
        geometry, found = result
        classes = self._places[found.classes]
        kept = classes >= 0
        return Prediction(
            geometry, Detections(found.boxes[kept], found.scores[kept], classes[kept])
        )
