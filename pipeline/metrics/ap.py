"""Average precision under the VOC 2007, VOC 2012 and COCO rules, with bootstrap intervals.

A bootstrap resample is just a weight per image, so one function computes both the figure itself
(all weights 1) and many resamples at once. R counts resamples, T IoU thresholds.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from pipeline.core.boxes import Array
from pipeline.metrics import coco
from pipeline.metrics.matching import MATCH_IOU, Outcome
from pipeline.metrics.ranking import ClassRanking, Ranking
from pipeline.metrics.tables import AP

PROTOCOLS = ("voc07", "voc12", "coco")
RESAMPLES = 200
_RECALL_LEVELS = {"voc07": np.arange(11) / 10, "coco": np.linspace(0, 1, 101)}
_VALUES_AT_ONCE = 4_000_000


def class_ap(ranking: ClassRanking, protocol: str, weights: Array) -> Array:
    """AP [R, T] for image weights [R, images]. NaN where there is nothing to find."""
    rows = ranking.predictions
    # Precision peaks only at hits, so the other rows matter only as a running count.
    if protocol == "coco":
        notable = np.flatnonzero(rows.coco_hits | rows.coco_ignored)
        hit, ignored = coco.unpack(rows.coco_hits[notable]), coco.unpack(rows.coco_ignored[notable])
    else:
        notable = np.flatnonzero(
            (rows.outcome == Outcome.CORRECT) | (rows.outcome == Outcome.IGNORED)
        )
        hit = rows.outcome[None, notable] == Outcome.CORRECT
        ignored = ~hit
    truths = weights[:, ranking.truth_images].sum(axis=1, dtype=np.int64)
    seen = weights.take(rows.image, axis=1).cumsum(axis=1, dtype=np.int32)[:, notable]
    weight = weights[:, rows.image[notable]]

    ap = np.empty((len(weights), len(hit)))
    for threshold, (hits, ignores) in enumerate(zip(hit, ignored, strict=True)):
        judged = (seen - (weight * ignores).cumsum(axis=1))[:, hits]
        found = weight[:, hits].cumsum(axis=1, dtype=np.int64)
        precision = found / judged.clip(min=1)
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        if protocol == "voc12":
            ap[:, threshold] = (envelope * weight[:, hits]).sum(axis=1) / truths.clip(min=1)
        else:
            ap[:, threshold] = _mean_at_recall(envelope, found, truths, _RECALL_LEVELS[protocol])
    ap[truths == 0] = np.nan
    return ap


def _mean_at_recall(envelope: Array, found: Array, truths: Array, levels: Array) -> Array:
    means = np.empty(len(truths))
    for row, total in enumerate(truths.clip(min=1)):
        reached = np.searchsorted(found[row] / total, levels)
        means[row] = envelope[row, reached[reached < found.shape[1]]].sum() / len(levels)
    return means


def average_precision(ranking: Ranking, protocol: str) -> dict[str, Array]:
    """Each class's AP at each of the protocol's IoU thresholds."""
    once = np.ones((1, ranking.images), np.int16)
    return {name: class_ap(own, protocol, once)[0] for name, own in ranking.classes.items()}


def mean_ap(ranking: Ranking, protocol: str = "voc07") -> float:
    """The mean over the classes that have true objects."""
    values = [ap.mean() for ap in average_precision(ranking, protocol).values()]
    return float(np.nanmean(values)) if not np.isnan(values).all() else float("nan")


def resampled_ap(ranking: Ranking, protocol: str, resamples: int = RESAMPLES) -> Array:
    """AP [R, classes]. Rankings of the same images get the same resamples, and so pair up."""
    rankings = list(ranking.classes.values())
    longest = max([ranking.images, *(len(own.predictions.image) for own in rankings)])
    chunks = [
        np.stack([class_ap(own, protocol, weights).mean(axis=1) for own in rankings], axis=1)
        for weights in _resamples(ranking.images, resamples, max(1, _VALUES_AT_ONCE // longest))
    ]
    return np.concatenate(chunks)


def _resamples(images: int, count: int, at_once: int) -> Iterator[Array]:
    random = np.random.default_rng(0)
    for done in range(0, count, at_once):
        draws = (random.integers(images, size=images) for _ in range(min(at_once, count - done)))
        yield np.stack([np.bincount(drawn, minlength=images) for drawn in draws]).astype(np.int16)


def ap_table(
    ranking: Ranking,
    model: str,
    score_floor: float,
    min_iou: float = MATCH_IOU,
    protocols: Sequence[str] = PROTOCOLS,
) -> pa.Table:
    rows = []
    for protocol in protocols if ranking.classes else ():
        resampled = resampled_ap(ranking, protocol)
        is_coco = protocol == "coco"
        for column, (name, ap) in enumerate(average_precision(ranking, protocol).items()):
            truths = len(ranking.classes[name].truth_images)
            row = {
                "model": model,
                "protocol": protocol,
                "label": name,
                "truths": truths,
                "iou": "0.5:0.95" if is_coco else f"{min_iou:g}",
                "score_floor": score_floor,
                "images": ranking.images,
            }
            if truths:
                low, high = np.nanpercentile(resampled[:, column], [2.5, 97.5])
                row |= {"ap": ap.mean(), "ap_low": low, "ap_high": high}
                row |= {"ap50": ap[0], "ap75": ap[5]} if is_coco else {}
            rows.append(row)
    return pa.Table.from_pylist(rows, AP)


def precision_recall(ranking: ClassRanking) -> tuple[Array, Array, Array]:
    """Score, hits so far and predictions so far, at each distinct score, by the VOC rule."""
    rows = ranking.predictions
    judged = rows.outcome != Outcome.IGNORED
    scores = rows.score[judged]
    last_of_score = np.flatnonzero(np.diff(scores, append=-np.inf))
    hits = (rows.outcome[judged] == Outcome.CORRECT).cumsum()
    return scores[last_of_score], hits[last_of_score], last_of_score + 1
