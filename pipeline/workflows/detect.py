"""`lookonce detect`."""

from collections.abc import Mapping, Sequence

from pipeline.core.errors import LookonceError
from pipeline.core.progress import SILENT, Progress
from pipeline.detectors import Device, Precision
from pipeline.detectors.catalogue import ModelLike, Names
from pipeline.results.runs import Run
from pipeline.storage.files import PathLike
from pipeline.workflows.detect_settings import DetectSettings
from pipeline.workflows.places import lasting_folder, require_lasting_input
from pipeline.workflows.updating import find_all, label, start_run


class UnfinishedError(LookonceError):
    """Part of the input is not labelled. `run` says what is."""

    def __init__(self, run: Run) -> None:
        super().__init__("\n".join(run.problems))
        self.run = run


def detect(
    input: PathLike,
    output: PathLike,
    *,
    model: ModelLike | None = None,
    find: Names | None = None,
    classes: Names | None = None,
    tile: int | None = None,
    fps: float | None = None,
    image_column: str | None = None,
    labels: PathLike | None = None,
    class_names: Mapping[str, str] | None = None,
    min_score: float = 0.2,
    thresholds: PathLike | None = None,
    device: Device = "auto",
    precision: Precision = "auto",
    workers: int | None = None,
    relabel: bool = False,
    keep_existing: bool = False,
    split: str | None = None,
    exclude: Sequence[str] = (),
    retry_errors: bool = False,
    max_error_share: float = 0.1,
    dry_run: bool = False,
    verbose: bool = False,
    progress: Progress = SILENT,
) -> Run:
    """Label what is new in `input` into `output`. Each keyword is the flag of the same name."""
    options = {k: v for k, v in locals().items() if k not in ("input", "output", "progress")}
    settings = DetectSettings(**options)
    lasting_folder(output)
    require_lasting_input(input)
    return detect_with(settings, input, output, progress)


def detect_with(
    settings: DetectSettings, input: PathLike, output: PathLike, progress: Progress
) -> Run:
    run = start_run("detect", [input], output, settings)
    model = settings.open_model()
    label(run, find_all([input], run.output, settings), model, settings, progress)
    if run.problems:
        raise UnfinishedError(run)
    return run
