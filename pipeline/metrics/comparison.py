"""How two models differ in VOC07 AP, by a paired bootstrap over the same images."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.classes import ClassNames
from pipeline.core.names import class_key
from pipeline.metrics.ap import average_precision, resampled_ap
from pipeline.metrics.ranking import Ranking

ENOUGH_IMAGES = 30  # on fewer, the bootstrap has too little to draw from
ENOUGH_TRUTHS = 20  # a class with fewer objects counts only towards the mean
_FALSE_ALARM = 0.025  # for the mean, and for all the classes together


@dataclass(frozen=True)
class Difference:
    """One AP, in 0-1, under the current model and under the candidate."""

    before: float
    after: float
    standard_error: float
    truths: int

    @property
    def change(self) -> float:
        return self.after - self.before

    def interval(self, risk: float = _FALSE_ALARM) -> tuple[float, float]:
        """Bounds on the change, each wrong with probability `risk`. By default a 95% interval."""
        margin = NormalDist().inv_cdf(1 - risk) * self.standard_error
        return self.change - margin, self.change + margin


@dataclass(frozen=True)
class Comparison:
    mean: Difference
    classes: dict[str, Difference]

    def regressions(self) -> list[str]:
        """Where the candidate is surely worse."""
        judged = {name: own for name, own in self.classes.items() if own.truths >= ENOUGH_TRUTHS}
        tests = [("overall", self.mean, _FALSE_ALARM)]
        tests += [(f"on {name}", own, _FALSE_ALARM / len(judged)) for name, own in judged.items()]
        return [
            f"{where} by {-100 * difference.change:.1f} AP"
            for where, difference, risk in tests
            if difference.interval(risk)[1] < 0
        ]


def compare_rankings(candidate: Ranking, current: Ranking) -> Comparison | None:
    """Over the current model's classes that have true objects; None if there are none.

    Both must rank the same images. A class that the candidate lacks has an AP of 0.
    """
    truths = {name: len(own.truth_images) for name, own in current.classes.items()}
    names = [name for name, count in truths.items() if count]
    if not names:
        return None
    spelling = ClassNames.of(list(candidate.classes))
    before = _ap_then_resamples(current, names)
    after = _ap_then_resamples(candidate, [spelling.name_of(name) for name in names])
    after[np.isnan(before)] = np.nan
    drawn = ~np.isnan(before).all(1)  # a resample may hold no object at all

    def difference(old: Array, new: Array, count: int) -> Difference:
        return Difference(float(old[0]), float(new[0]), float(np.nanstd((new - old)[1:])), count)

    means = np.nanmean(before[drawn], axis=1), np.nanmean(after[drawn], axis=1)
    return Comparison(
        difference(*means, sum(truths.values())),
        {
            name: difference(old, new, truths[name])
            for name, old, new in zip(names, before.T, after.T, strict=True)
        },
    )


def _ap_then_resamples(ranking: Ranking, names: list[str]) -> Array:
    """[1 + resamples, names]: the figure itself in the first row."""
    measured = np.concatenate(list(average_precision(ranking, "voc07").values()))
    values = np.vstack([measured, resampled_ap(ranking, "voc07")])
    columns = dict(zip(map(class_key, ranking.classes), values.T, strict=True))
    return np.stack([columns.get(class_key(name), np.zeros(len(values))) for name in names], 1)
