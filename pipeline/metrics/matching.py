"""Which prediction found which object, by the VOC rule, for many images at once."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from pipeline.core import boxes as box
from pipeline.core.boxes import Array
from pipeline.core.names import class_key
from pipeline.core.records import Detections, Truth

MATCH_IOU = 0.5
NEAR_IOU = 0.1  # the paper's line between a badly placed box and background
SCORE_FLOOR = 0.001
_PAIRS_AT_ONCE = 1_000_000


class Outcome(IntEnum):
    CORRECT = 0
    DUPLICATE = 1
    LOCALISATION = 2
    WRONG_CLASS = 3
    BACKGROUND = 4
    IGNORED = 5
    MISSED = 6

    @property
    def text(self) -> str:
        return self.name.lower().replace("_", " ")


class Predicted(NamedTuple):
    image: Array  # [P] image numbers
    label: Array  # [P] class numbers
    score: Array  # [P]
    boxes: Array  # [P, 4]

    @classmethod
    def of(cls, per_image: Sequence[Detections]) -> "Predicted":
        return cls(
            np.repeat(np.arange(len(per_image)), [len(found.scores) for found in per_image]),
            np.concatenate([np.empty(0, int), *(found.classes for found in per_image)]),
            np.concatenate([np.empty(0), *(found.scores for found in per_image)]),
            np.concatenate([np.empty((0, 4)), *(found.boxes for found in per_image)]),
        )

    def take(self, rows: Array) -> "Predicted":
        return Predicted(*(column[rows] for column in self))


class Actual(NamedTuple):
    image: Array  # [T]
    label: Array  # [T] class numbers, or -1 for a class that the model lacks
    boxes: Array  # [T, 4]
    difficult: Array  # [T]
    crowd: Array  # [T]

    @classmethod
    def of(cls, per_image: Sequence[Truth], classes: Sequence[str]) -> "Actual":
        numbers = {class_key(name): number for number, name in enumerate(classes)}
        objects = [found for truth in per_image for found in truth.objects]
        return cls(
            np.repeat(np.arange(len(per_image)), [len(truth.objects) for truth in per_image]),
            np.array([numbers.get(class_key(found.class_name), -1) for found in objects], int),
            box.as_boxes([found.box for found in objects]),
            np.array([found.difficult for found in objects], bool),
            np.array([found.crowd for found in objects], bool),
        )

    def take(self, rows: Array) -> "Actual":
        return Actual(*(column[rows] for column in self))

    @property
    def counted(self) -> Array:
        """The objects that a detector is expected to find."""
        return ~self.difficult & ~self.crowd & (self.label >= 0)


class Matching(NamedTuple):
    outcome: Array  # [P] Outcome
    iou: Array  # [P] with the object that explains the outcome
    truth: Array  # [P] that object's row, or -1


def group_of(rows: Predicted | Actual) -> Array:
    """One number per image and class."""
    return (rows.image.astype(np.int64) << 32) + rows.label


def match_voc(predicted: Predicted, actual: Actual, min_iou: float = MATCH_IOU) -> Matching:
    """Each prediction goes to the object of its class that it overlaps most; the best score wins.

    Everything that misses is BACKGROUND here. `explain_misses` tells the kinds apart.
    """
    groups = group_of(predicted)
    overlap, truth = best_overlap(groups, predicted.boxes, group_of(actual), actual, ~actual.crowd)
    outcome = np.full(len(overlap), Outcome.BACKGROUND, np.int8)
    if actual.crowd.any():
        cover, _ = best_overlap(
            groups, predicted.boxes, group_of(actual), actual, actual.crowd, _cover
        )
        outcome[cover >= min_iou] = Outcome.IGNORED

    near = np.flatnonzero(overlap >= min_iou)
    near = near[np.argsort(-predicted.score[near], kind="stable")]
    outcome[near] = Outcome.DUPLICATE
    outcome[near[np.unique(truth[near], return_index=True)[1]]] = Outcome.CORRECT
    outcome[near[actual.difficult[truth[near]]]] = Outcome.IGNORED
    return Matching(outcome, overlap, truth)


def explain_misses(matching: Matching, predicted: Predicted, actual: Actual) -> Matching:
    """Split the misses as the paper's error analysis does."""
    outcome, overlap, truth = (column.copy() for column in matching)
    outcome[(outcome == Outcome.BACKGROUND) & (overlap >= NEAR_IOU)] = Outcome.LOCALISATION
    rest = np.flatnonzero(outcome == Outcome.BACKGROUND)
    overlap[rest], truth[rest] = best_overlap(
        predicted.image[rest], predicted.boxes[rest], actual.image, actual, ~actual.crowd
    )
    outcome[rest[overlap[rest] >= NEAR_IOU]] = Outcome.WRONG_CLASS
    truth[overlap < NEAR_IOU] = -1
    return Matching(outcome, overlap, truth)


def best_overlap(
    groups: Array,
    boxes: Array,
    true_groups: Array,
    actual: Actual,
    among: Array,
    measure: Callable[[Array, Array], Array] = box.iou,
) -> tuple[Array, Array]:
    """For each box, the largest overlap with a true object of its group, and that object's row."""
    rows = np.flatnonzero(among)
    rows = rows[np.argsort(true_groups[rows], kind="stable")]
    known, first, sizes = np.unique(true_groups[rows], return_index=True, return_counts=True)
    best, best_row = np.zeros(len(groups)), np.full(len(groups), -1)
    if not len(known):
        return best, best_row
    slot = np.searchsorted(known, groups).clip(max=len(known) - 1)
    present = np.flatnonzero(known[slot] == groups)
    chunks = 1 + sizes[slot[present]].sum() // _PAIRS_AT_ONCE
    for chunk in np.array_split(present, chunks):
        counts = sizes[slot[chunk]]
        starts = counts.cumsum() - counts
        pairs = np.arange(counts.sum())
        partner = rows[pairs + np.repeat(first[slot[chunk]] - starts, counts)]
        overlap = measure(np.repeat(boxes[chunk], counts, axis=0), actual.boxes[partner])
        best[chunk] = np.maximum.reduceat(overlap, starts)
        is_best = overlap == np.repeat(best[chunk], counts)
        best_row[chunk] = partner[np.minimum.reduceat(np.where(is_best, pairs, len(pairs)), starts)]
    return best, best_row


def may_match(predicted: Predicted, actual: Actual) -> Array:
    """The predictions that overlap an object or a crowd enough to be anything but wrong."""
    groups, true_groups = group_of(predicted), group_of(actual)
    overlap, _ = best_overlap(groups, predicted.boxes, true_groups, actual, ~actual.crowd)
    cover, _ = best_overlap(groups, predicted.boxes, true_groups, actual, actual.crowd, _cover)
    return np.maximum(overlap, cover) >= MATCH_IOU - 1e-6


def _cover(boxes: Array, crowds: Array) -> Array:
    return box.intersection(boxes, crowds) / box.area(boxes).clip(min=1e-12)
