"""`lookonce calibrate`, and the check that a later run resembles the calibration set."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow.compute as pc

from pipeline.core.errors import UsageError
from pipeline.core.names import counted, first_few
from pipeline.metrics.prevalence import Prevalence, differences
from pipeline.metrics.thresholds import Thresholds, fit_thresholds
from pipeline.results import Output, Unit
from pipeline.storage.files import PathLike
from pipeline.workflows.places import lasting_place, whole_output

_MOST_UNITS = 40  # a larger run is judged by an even sample of its units


def calibrate(output: PathLike, file: PathLike, *, target_precision: float = 0.9) -> Thresholds:
    """Fit thresholds for the model that labelled `output` last, and save them to `file`."""
    uri, held = lasting_place(file), whole_output(output)
    thresholds = fit_from_output(held, held.latest_model(), target_precision)
    thresholds.save(uri)
    return thresholds


def fit_from_output(held: Output, model: str, target_precision: float) -> Thresholds:
    """Fit thresholds on the labelled images that `model` was not trained on."""
    units, record = held.labelled_units(model), held.model(model)
    if not units:
        raise UsageError(
            f"{held.uri} holds no labelled images for {model}. "
            "Run `lookonce detect` on images that have labels first."
        )
    ranking = held.ranking(model, without=record.trained_on)
    if not ranking.images:
        raise UsageError(
            f"{model} was trained on every labelled image in {held.uri}. "
            "Calibrate on images that it has not seen."
        )
    min_score = max(unit.min_score for unit in units)
    thresholds = fit_thresholds(ranking, model, target_precision, min_score)
    return replace(thresholds, calibration_set=Prevalence.of_ranking(ranking, min_score))


def unlike_calibration(held: Output, thresholds: Thresholds | None, run: str) -> list[str]:
    """A flag, if the images that `run` gives verdicts are unlike the calibration set.

    Call it before the verdicts of earlier runs are rewritten, so that their images count too.
    """
    if thresholds is None or thresholds.calibration_set is None:
        return []
    units = [unit for unit in held.units if unit.run == run and unit.model == thresholds.model]
    units = units or held.stale_verdicts(thresholds)
    if not units:
        return []
    now = _prevalence(held, units[:: -(-len(units) // _MOST_UNITS)], thresholds.model)
    found = differences(now, thresholds.calibration_set)
    changes = [
        f"{name} in {share:.0%} of them against {before:.0%}"
        for name, share, before in sorted(found, key=lambda d: (-abs(d[1] - d[2]), d[0]))
    ]
    if not changes:
        return []
    return [
        f"These images are unlike the {counted(thresholds.images, 'image')} that the thresholds "
        f"were fitted on: the model sees {first_few(changes, 3)}. Accepted boxes may be far below "
        f"{thresholds.target_precision:.0%} precision. Calibrate on images like these."
    ]


def _prevalence(held: Output, units: Sequence[Unit], model: str) -> Prevalence:
    boxes = held.read("detections", units, ("image", "label", "score"))
    best = boxes.group_by(["label", "image"]).aggregate([("score", "max")])
    scores = {
        name: best.filter(pc.field("label") == name)["score_max"].to_numpy()
        for name in held.model(model).classes
    }
    images = sum(unit.images - unit.errors for unit in units)
    return Prevalence.of(scores, images, max(unit.min_score for unit in units))
