"""Whether one model is worse than another, by a paired bootstrap over the same images."""

from statistics import NormalDist

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.names import class_key
from pipeline.metrics.ap import average_precision, resampled_ap
from pipeline.metrics.ranking import Ranking

ENOUGH_TRUTHS = 20  # a class with fewer objects counts only towards the mean
_FALSE_ALARM = 0.025  # for the mean, and for all the classes together


def regressions(candidate: Ranking, current: Ranking) -> list[str]:
    """Where the candidate is surely worse. A class that it no longer knows has an AP of 0."""
    truths = {name: len(own.truth_images) for name, own in current.classes.items()}
    names = [name for name, count in truths.items() if count]
    if not names:
        return []
    before, after = _ap_then_resamples(current, names), _ap_then_resamples(candidate, names)
    after[np.isnan(before)] = np.nan
    change = after - before
    judged = [column for column, name in enumerate(names) if truths[name] >= ENOUGH_TRUTHS]
    tests = [("overall", np.nanmean(change[~np.isnan(change).all(1)], axis=1), _FALSE_ALARM)]
    tests += [(f"on {names[c]}", change[:, c], _FALSE_ALARM / len(judged)) for c in judged]
    return [
        f"{where} by {-100 * values[0]:.1f} AP"
        for where, values, risk in tests
        if values[0] + NormalDist().inv_cdf(1 - risk) * np.nanstd(values[1:]) < 0
    ]


def _ap_then_resamples(ranking: Ranking, names: list[str]) -> Array:
    """[1 + resamples, names]: the figure itself in the first row."""
    measured = np.concatenate(list(average_precision(ranking, "voc07").values()))
    values = np.vstack([measured, resampled_ap(ranking, "voc07")])
    columns = dict(zip(map(class_key, ranking.classes), values.T, strict=True))
    return np.stack([columns.get(class_key(name), np.zeros(len(values))) for name in names], 1)
