"""Which cell learns which object. Needs no torch, so that data workers start quickly."""

from collections.abc import Sequence

import numpy as np

from pipeline.core import boxes as box
from pipeline.core.boxes import Array


def assign_cells(
    objects: Sequence[tuple[Array, Array]], side: int, radius: float = 0
) -> tuple[Array, Array, Array]:
    """The fields of `grid.Targets`, for images given as (boxes [K, 4] in 0-1, class numbers [K]).

    The cell that holds an object's centre learns it. So does every cell whose own centre is
    inside the box and within `radius` cells. Where objects share a cell, one whose centre is there
    wins, and then the smaller.
    """
    boxes = np.zeros((len(objects), side * side, 4), np.float32)
    classes = np.full((len(objects), side * side), -1)
    share = np.zeros((len(objects), side * side), np.float32)
    cells = np.stack(np.divmod(np.arange(side * side), side)[::-1], 1)[:, None]
    middles = (cells + 0.5) / side
    for image, (true_boxes, labels) in enumerate(objects):
        if not len(labels):
            continue
        centres = box.to_cxcywh(true_boxes)[:, :2]
        holds_centre = (cells == np.floor(centres * side).clip(0, side - 1)).all(2)
        inside = ((middles > true_boxes[:, :2]) & (middles < true_boxes[:, 2:])).all(2)
        near = (np.abs(middles - centres) * side < radius).all(2)
        claim = np.where(
            holds_centre | (inside & near), 2 + holds_centre - box.area(true_boxes) / 2, 0
        )
        taken = claim.any(1)
        winner = claim.argmax(1)[taken]
        boxes[image, taken], classes[image, taken] = true_boxes[winner], labels[winner]
        share[image, taken] = 1 / np.bincount(winner)[winner]
    return boxes, classes, share
