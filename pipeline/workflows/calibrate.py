"""`lookonce calibrate`."""

from pipeline.core.errors import UsageError
from pipeline.metrics.thresholds import Thresholds, fit_thresholds
from pipeline.results import Output
from pipeline.storage.files import PathLike
from pipeline.workflows.places import lasting_place


def calibrate(output: PathLike, file: PathLike, *, target_precision: float = 0.9) -> Thresholds:
    """Fit thresholds for the model that labelled `output` last, and save them to `file`."""
    uri, held = lasting_place(file), Output.finished(output)
    thresholds = fit_from_output(held, held.latest_model(), target_precision)
    thresholds.save(uri)
    return thresholds


def fit_from_output(held: Output, model: str, target_precision: float) -> Thresholds:
    units = held.labelled_units(model)
    if not units:
        raise UsageError(
            f"{held.uri} holds no labelled images for {model}. "
            "Run `lookonce detect` on images that have labels first."
        )
    ranking = held.ranking(model, without=held.model(model).trained_on)
    if not ranking.images:
        raise UsageError(
            f"{model} was trained on every labelled image in {held.uri}. "
            "Calibrate on images that it has not seen."
        )
    return fit_thresholds(ranking, model, target_precision, max(unit.min_score for unit in units))
