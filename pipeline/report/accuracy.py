"""The page's figures on accuracy, for one model on labelled images."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.metrics.ap import precision_recall
from pipeline.metrics.matching import Outcome
from pipeline.metrics.ranking import MATCH_COLUMNS, ClassRanking, MatchRows, rank
from pipeline.report.galleries import Photo, as_shown, mistake_gallery
from pipeline.results import Output

MOST_CLASSES = 200
_MATRIX_CLASSES = 25
_SAMPLE_IMAGES = 10_000  # curves and error counts read no more than about this many
_DEFAULT_MIN_SCORE = 0.2


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    model: str
    images: int
    sampled: int
    min_score: float
    means: dict[str, float]  # by protocol
    classes: list[dict[str, Any]]  # rows of `ap`, each with its `curve`
    outcomes: dict[str, int]
    matrix_classes: list[str]
    matrix: Counter[tuple[str | None, str | None]]  # by true class and predicted class
    mistakes: list[Photo]


def accuracy_of(held: Output, model: str) -> Accuracy | None:
    scored = [row for row in held.read("ap").to_pylist() if row["truths"]]
    model = next(
        (row["model"] for row in scored if row["model"] == model),
        scored[-1]["model"] if scored else "",
    )
    rows = [row for row in scored if row["model"] == model]
    if not rows:
        return None
    units = sorted(held.labelled_units(model), key=lambda unit: unit.run, reverse=True)
    enough = np.searchsorted(np.cumsum([unit.labelled for unit in units]), _SAMPLE_IMAGES) + 1
    matches = held.read("matches", units[:enough] or None, (*MATCH_COLUMNS, "true_label"))
    images, labels = (pc.unique(matches[name]).to_pylist() for name in ("image", "label"))
    ranking = rank(MatchRows.of(matches, images, labels), labels, len(images))

    min_score = units[0].min_score if units else _DEFAULT_MIN_SCORE
    outcomes, matrix = _count_outcomes(as_shown(matches, min_score))
    classes = sorted(
        (row for row in rows if row["protocol"] == "voc07"), key=lambda row: -row["truths"]
    )
    return Accuracy(
        model=model,
        images=rows[0]["images"],
        sampled=sum(unit.labelled for unit in units[:enough]) or rows[0]["images"],
        min_score=min_score,
        means={
            protocol: float(np.mean([row["ap"] for row in rows if row["protocol"] == protocol]))
            for protocol in dict.fromkeys(row["protocol"] for row in rows)
        },
        classes=[
            row | {"curve": _curve(ranking.classes.get(row["label"]))}
            for row in sorted(classes[:MOST_CLASSES], key=lambda row: -row["ap"])
        ],
        outcomes=outcomes,
        matrix_classes=sorted(row["label"] for row in classes[:_MATRIX_CLASSES]),
        matrix=matrix,
        mistakes=mistake_gallery(held, units) if units else [],
    )


def _curve(own: ClassRanking | None) -> str:
    """The best precision at each recall, as SVG points in a 100 by 100 square."""
    if own is None or not len(own.truth_images):
        return ""
    _, hits, seen = precision_recall(own)
    best = np.append(np.maximum.accumulate((hits / seen)[::-1])[::-1], 0)
    levels = np.arange(0, 101, 2)
    precision = best[np.searchsorted(100 * hits / len(own.truth_images), levels)]
    return " ".join(f"{x},{100 - 100 * y:.0f}" for x, y in zip(levels, precision, strict=True))


def _count_outcomes(matches: pa.Table) -> tuple[dict[str, int], Counter]:
    outcomes = {outcome.text: 0 for outcome in Outcome if outcome != Outcome.IGNORED}
    matrix: Counter[tuple[str | None, str | None]] = Counter()
    groups = matches.group_by(["outcome", "label", "true_label"]).aggregate([([], "count_all")])
    for outcome, label, true_label, count in zip(*groups.to_pydict().values(), strict=True):
        outcomes[outcome] += count
        if outcome == Outcome.MISSED.text:
            matrix[label, None] += count
        else:
            is_object = outcome in (Outcome.CORRECT.text, Outcome.WRONG_CLASS.text)
            matrix[true_label if is_object else None, label] += count
    return outcomes, matrix
