"""Keeping only some of a model's classes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches

import numpy as np

from pipeline.core.digest import fingerprint
from pipeline.core.errors import ImageError, UsageError
from pipeline.core.names import class_key, first_few
from pipeline.core.pictures import Picture
from pipeline.core.records import Detections, Prediction
from pipeline.detectors import Detector, Device, Model, Portable, Precision
from pipeline.detectors.wrapper import ModelWrapper


def keep_classes(model: Model, names: str | Sequence[str]) -> Model:
    """`model` with only these classes, in its own order and spelling."""
    listed = names.split(",") if isinstance(names, str) else names
    wanted = {_class_called(name.strip(), model) for name in listed if name.strip()}
    if not wanted:
        raise UsageError("--classes is empty. Name some classes, or leave it out to keep them all.")
    kept = tuple(name for name in model.classes if name in wanted)
    return model if kept == model.classes else SomeClasses(model, kept)


def _class_called(name: str, model: Model) -> str:
    by_key = {class_key(known): known for known in model.classes}
    if class_key(name) in by_key:
        return by_key[class_key(name)]
    near = [by_key[key] for key in get_close_matches(class_key(name), by_key)]
    hint = (
        f"Did you mean {' or '.join(near)}?" if near else f"It has {first_few(model.classes, 20)}."
    )
    raise UsageError(f"{model.id} has no class {name!r}. {hint}")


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
