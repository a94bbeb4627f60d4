"""Which cell learns which object. Needs no torch, so that data workers start quickly."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.core import boxes as box
from pipeline.core.boxes import Array

#: In place of a cell's class: it holds nothing, or it is neither object nor background.
EMPTY, IGNORED = -1, -2
#: In place of a box's class: a region of many objects.
CROWD = -3
#: A teacher's box that is less certain than this is doubtful.
LIKELY = 0.5


class Objects(NamedTuple):
    """What there is to learn in one image."""

    boxes: Array  # [K, 4] in 0-1
    classes: Array  # [K] class numbers, or `CROWD`
    certainty: Array  # [K]

    def only(self, kept: Array) -> "Objects":
        return Objects(*(column[kept] for column in self))


def assign_cells(objects: Sequence[Objects], side: int, radius: float = 0) -> tuple[Array, ...]:
    """The fields of `grid.Targets`.

    The cell that holds an object's centre learns it. So does every cell whose own centre is
    inside the box and within `radius` cells. Where objects share a cell, a likely one beats a
    doubtful one, then one whose centre is there wins, and then the smaller. Of the cells that are
    left, those inside a crowd are ignored.
    """
    boxes = np.zeros((len(objects), side * side, 4), np.float32)
    classes = np.full((len(objects), side * side), EMPTY)
    share, certainty = np.zeros((2, len(objects), side * side), np.float32)
    for image, (true_boxes, labels, certainties) in enumerate(objects):
        if not len(labels):
            continue
        holds_centre, inside, near = _cells_of(true_boxes, side, radius)
        wanted = holds_centre | (inside & (near | (labels == CROWD)))
        classes[image, wanted.any(1)] = IGNORED
        merit = 2 + 2 * (certainties >= LIKELY) + holds_centre - box.area(true_boxes) / 2
        claim = np.where(wanted & (labels >= 0), merit, 0)
        taken = claim.any(1)
        winner = claim[taken].argmax(1)
        boxes[image, taken], classes[image, taken] = true_boxes[winner], labels[winner]
        share[image, taken] = 1 / np.bincount(winner)[winner]
        certainty[image, taken] = certainties[winner]
    return boxes, classes, share, certainty


def _cells_of(boxes: Array, side: int, radius: float) -> list[Array]:
    """Three masks [S*S, K]: the cell holds the box's centre, is inside it, is near its centre."""
    centres, steps = box.to_cxcywh(boxes)[:, :2], np.arange(side)[:, None, None]
    middles = (steps + 0.5) / side
    by_axis = (
        steps == np.floor(centres * side).clip(0, side - 1),
        (middles > boxes[:, :2]) & (middles < boxes[:, 2:]),
        np.abs(middles - centres) * side < radius,
    )
    return [(mask[:, None, :, 1] & mask[:, :, 0]).reshape(side * side, -1) for mask in by_axis]
