"""Every image's matches in one order per class, which is what AP and thresholds are read from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.core.boxes import Array
from pipeline.metrics.matches import OUTCOMES
from pipeline.metrics.matching import Outcome

MATCH_COLUMNS = ("image", "label", "score", "outcome", "coco_hits", "coco_ignored")


class MatchRows(NamedTuple):
    """Rows of `matches` with numbers in place of text: a fifth of the memory."""

    image: Array
    label: Array
    score: Array
    outcome: Array
    coco_hits: Array
    coco_ignored: Array

    @classmethod
    def of(cls, matches: pa.Table, images: Sequence[str], classes: Sequence[str]) -> "MatchRows":
        """Number the rows by position in `images`. Rows of other images are left out."""
        image = pc.index_in(matches["image"], pa.array(images, pa.string()))
        matches = matches.filter(image.is_valid())
        return cls(
            image.drop_null().to_numpy(),
            pc.index_in(matches["label"], pa.array(classes, pa.string())).to_numpy(),
            matches["score"].fill_null(0).to_numpy(),
            pc.index_in(matches["outcome"], OUTCOMES).to_numpy().astype(np.int8),
            matches["coco_hits"].fill_null(0).to_numpy(),
            matches["coco_ignored"].fill_null(0).to_numpy(),
        )

    @classmethod
    def join(cls, parts: Iterable["MatchRows"]) -> "MatchRows":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, rows: Array) -> "MatchRows":
        return MatchRows(*(column[rows] for column in self))


class ClassRanking(NamedTuple):
    predictions: MatchRows  # best score first
    truth_images: Array  # the image of each object that counts


@dataclass(frozen=True)
class Ranking:
    classes: dict[str, ClassRanking]
    images: int


def rank(rows: MatchRows, classes: Sequence[str], images: int) -> Ranking:
    """Equal scores go by image number, then by row, so no order of work can change the result."""
    by_class = np.argsort(rows.label.astype(np.min_scalar_type(len(classes))), kind="stable")
    ends = np.bincount(rows.label, minlength=len(classes)).cumsum()
    rankings = {}
    for name, own in zip(classes, np.split(by_class, ends[:-1]), strict=False):
        outcome = rows.outcome[own]
        truths = own[(outcome == Outcome.CORRECT) | (outcome == Outcome.MISSED)]
        predicted = own[outcome != Outcome.MISSED]
        order = np.lexsort((rows.image[predicted], -rows.score[predicted]))
        rankings[name] = ClassRanking(rows.take(predicted[order]), rows.image[truths])
    return Ranking(rankings, images)


def content_order(hashes: Sequence[str], names: Sequence[str]) -> Array:
    """A number for each image that depends on its content, and not on its shard or its place."""
    table = pa.table({"hash": pa.array(hashes, pa.string()), "name": pa.array(names, pa.string())})
    order = pc.sort_indices(table, [("hash", "ascending"), ("name", "ascending")]).to_numpy()
    return np.argsort(order).astype(np.int32)
