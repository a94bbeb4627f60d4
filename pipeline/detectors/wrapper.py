"""The base of models that change one thing about another."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.core.progress import SILENT, Progress
from pipeline.detectors import Detector, Device, Model, Portable, Precision


@dataclass(frozen=True)
class ModelWrapper:
    """Behaves as `model` does, except where a subclass says otherwise."""

    model: Model

    @property
    def id(self) -> str:
        return self.model.id

    @property
    def classes(self) -> tuple[str, ...]:
        return self.model.classes

    @property
    def input_size(self) -> int:
        return self.model.input_size

    @property
    def thresholds_uri(self) -> str | None:
        return self.model.thresholds_uri

    @property
    def origin(self) -> str | None:
        return self.model.origin

    def trained_on(self) -> frozenset[str]:
        return self.model.trained_on()

    def choose_precision(self, device: Device, precision: Precision) -> Precision:
        return self.model.choose_precision(device, precision)

    def pin(self, progress: Progress = SILENT) -> Sequence[str]:
        return self.model.pin(progress)

    def portable(self) -> Portable:
        return self.model.portable()

    def open(self, device: Device, precision: Precision, threads: int) -> Detector:
        return self.model.open(device, precision, threads)


def innermost(model: Model) -> Model:
    """The network's own description, without tiling, a choice of classes or a registry's id."""
    return innermost(model.model) if isinstance(model, ModelWrapper) else model
