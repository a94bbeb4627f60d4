"""How often a model sees each class in a set of images, and whether two sets differ in that.

A threshold's precision holds only while a class is about as common as it was at calibration: where
there are no cats, every accepted cat is wrong. Counts are kept for each class and several scores,
so that they stay comparable under another `--min-score` or `--classes`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.core.boxes import Array
from pipeline.metrics.drift import ENOUGH_IMAGES
from pipeline.metrics.ranking import Ranking

LEVELS = tuple(tenths / 10 for tenths in range(1, 10))
_LEAST_CHANGE, _LEAST_RATIO = 0.1, 2
_LEAST_EVIDENCE = 16  # a G statistic: four standard errors, since every class is tested


@dataclass(frozen=True, kw_only=True)
class Prevalence:
    images: int
    min_score: float  # counts at lower levels may be incomplete
    showing: dict[str, list[int]]  # by class: the images with such a box at each of `LEVELS`

    @classmethod
    def of(cls, best_scores: Mapping[str, Array], images: int, min_score: float) -> "Prevalence":
        """`best_scores` has, for each class, the best score of every image with such a box."""
        levels = np.array(LEVELS, np.float32)
        showing = {
            name: (own[:, None] >= levels).sum(0).tolist() for name, own in best_scores.items()
        }
        return cls(images=images, min_score=min_score, showing=showing)

    @classmethod
    def of_ranking(cls, ranking: Ranking, min_score: float) -> "Prevalence":
        best_scores = {
            name: rows.score[np.unique(rows.image, return_index=True)[1]]
            for name, (rows, _) in ranking.classes.items()
        }
        return cls.of(best_scores, ranking.images, min_score)


def differences(now: Prevalence, before: Prevalence) -> Iterator[tuple[str, float, float]]:
    """Each class that is much more or much less common, with its share of images now and before."""
    floor = max(now.min_score, before.min_score)
    index = next((n for n, level in enumerate(LEVELS) if level >= floor), None)
    if index is None or min(now.images, before.images) < ENOUGH_IMAGES:
        return
    for name in now.showing.keys() & before.showing.keys():
        counts = [(side.showing[name][index], side.images) for side in (now, before)]
        low, high = sorted(shares := [showing / images for showing, images in counts])
        matters = high - low > _LEAST_CHANGE and high > _LEAST_RATIO * low
        if matters and _evidence(counts) > _LEAST_EVIDENCE:
            yield name, shares[0], shares[1]


def _evidence(counts: Sequence[tuple[int, int]]) -> float:
    """The G statistic against one share for all. Unlike a z test, it stays sound on few images."""
    common = sum(showing for showing, _ in counts) / sum(images for _, images in counts)
    cells = [(showing, images * common) for showing, images in counts]
    cells += [(images - showing, images * (1 - common)) for showing, images in counts]
    return 2 * sum(seen * math.log(seen / expected) for seen, expected in cells if seen)
