"""What a user can ask of a labelling run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from pipeline.core.errors import UsageError
from pipeline.detectors import Device, Precision
from pipeline.detectors.catalogue import ModelLike
from pipeline.storage.files import PathLike
from pipeline.yolov1.files import DEFAULT_MODEL


@dataclass(frozen=True, kw_only=True)
class DetectSettings:
    model: ModelLike = DEFAULT_MODEL
    labels: PathLike | None = None
    min_score: float = 0.2
    thresholds: PathLike | None = None
    device: Device = "auto"
    precision: Precision = "auto"
    workers: int | None = None
    relabel: bool = False
    keep_existing: bool = False
    split: str | None = None
    exclude: Sequence[str] = ()
    retry_errors: bool = False
    max_error_share: float = 0.1
    dry_run: bool = False
    verbose: bool = False

    def __post_init__(self) -> None:
        if self.relabel and self.keep_existing:
            raise UsageError("--relabel and --keep-existing contradict each other. Pick one.")
        for name in ("min_score", "max_error_share"):
            if not 0 <= (value := getattr(self, name)) <= 1:
                raise UsageError(f"--{name.replace('_', '-')} is {value}. It must be from 0 to 1.")
        for name, choices in (("device", get_args(Device)), ("precision", get_args(Precision))):
            if getattr(self, name) not in choices:
                raise UsageError(f"--{name} must be one of {', '.join(choices)}.")
        if self.workers is not None and self.workers < 1:
            raise UsageError(f"--workers is {self.workers}. It must be at least 1.")
