"""What a user can ask of a run that labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pipeline.core.errors import UsageError, require_share
from pipeline.detectors import Device, Model, Precision
from pipeline.detectors.catalogue import ModelLike, Names, open_model
from pipeline.detectors.precisions import check_choices
from pipeline.inputs.sources import check_fps
from pipeline.storage.files import PathLike


@dataclass(frozen=True, kw_only=True)
class DetectSettings:
    """The options of `detect`, checked. `nightly`, `promote` and teaching run with them too."""

    model: ModelLike | None = None
    find: Names | None = None
    classes: Names | None = None
    tile: int | None = None
    fps: float | None = None
    image_column: str | None = None
    labels: PathLike | None = None
    class_names: Mapping[str, str] | None = None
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
        require_share("--min-score", self.min_score)
        require_share("--max-error-share", self.max_error_share)
        if self.fps is not None:
            check_fps(self.fps)
        check_choices(self.device, self.precision)
        if self.workers is not None and self.workers < 1:
            raise UsageError(f"--workers is {self.workers}. It must be at least 1.")

    def open_model(self) -> Model:
        return open_model(self.model, find=self.find, classes=self.classes, tile=self.tile)
