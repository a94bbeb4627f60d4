"""Detectors: pictures in, detections out. Also the CPU and CUDA runners that they share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, runtime_checkable

from pipeline.core.errors import ImageError
from pipeline.core.pictures import Picture
from pipeline.core.progress import SILENT, Progress
from pipeline.core.records import Prediction

Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]
#: Raise it when the same model would give another int8 graph. Cached graphs and features follow it.
INT8_GRAPH_VERSION = 3


class Detector(Protocol):
    """A model that is loaded on one device at one precision."""

    def predict(
        self, pictures: Sequence[Picture], floor: float
    ) -> Iterator[Prediction | ImageError]:
        """A result per picture, in order, down to score `floor`. Threads may call this at once."""


@dataclass(frozen=True)
class Portable:
    """What a registry keeps of a model, so that `open_model` can open it again anywhere.

    A lone file is opened by its path, and several by their folder's.
    """

    files: Mapping[str, Path]  # by the name that each gets in that folder
    name: str | None = None  # in place of files, for a model that is built in
    find: tuple[str, ...] | None = None
    classes: tuple[str, ...] | None = None
    tile: int | None = None


@runtime_checkable
class Model(Protocol):
    """A small, picklable description of a detector. Making one loads no network."""

    @property
    def id(self) -> str:
        """Identifies everything that changes the boxes. It is safe in a file name."""

    @property
    def classes(self) -> tuple[str, ...]: ...

    @property
    def input_size(self) -> int:
        """The longer side of the network's input, in pixels."""

    @property
    def thresholds_uri(self) -> str | None:
        """The thresholds that a registry keeps for this model."""

    @property
    def origin(self) -> str | None:
        """The hub's name and revision, for a model that comes from one."""

    def trained_on(self) -> frozenset[str]:
        """The content hash of every image that the model is known to have learnt from."""

    def choose_precision(self, device: Device, precision: Precision) -> Precision:
        """Settle `auto`, and refuse a precision that this model cannot run in on `device`."""

    def pin(self, progress: Progress = SILENT) -> Sequence[str]:
        """Put every file that `open` needs in the cache's `models` folder, and return their names.

        The driver calls this once and ships those files, so a run never sees a file replaced.
        """

    def portable(self) -> Portable:
        """The pinned files and the options that make this model."""

    def open(self, device: Device, precision: Precision, threads: int) -> Detector:
        """Load the pinned files from this machine's cache."""
