"""`lookonce calibrate`."""

from pipeline.core.errors import UsageError
from pipeline.metrics.thresholds import Thresholds, fit_thresholds
from pipeline.results.ledger import Ledger, finished_output
from pipeline.results.scoring import labelled_units, stored_ranking
from pipeline.storage.files import PathLike
from pipeline.workflows.places import lasting_place


def calibrate(output: PathLike, file: PathLike, *, target_precision: float = 0.9) -> Thresholds:
    """Fit thresholds for the model that labelled `output` last, and save them to `file`."""
    uri, ledger = lasting_place(file), finished_output(output)
    thresholds = fit_from_output(ledger, ledger.latest_model(), target_precision)
    thresholds.save(uri)
    return thresholds


def fit_from_output(ledger: Ledger, model: str, target_precision: float) -> Thresholds:
    units = labelled_units(ledger, model)
    if not units:
        raise UsageError(
            f"{ledger.output} holds no labelled images for {model}. "
            "Run `lookonce detect` on images that have labels first."
        )
    ranking = stored_ranking(ledger, model, without=ledger.described_model(model)["trained_on"])
    if not ranking.images:
        raise UsageError(
            f"{model} was trained on every labelled image in {ledger.output}. "
            "Calibrate on images that it has not seen."
        )
    return fit_thresholds(ranking, model, target_precision, max(unit.min_score for unit in units))
