"""From the boxes of a picture's overlapping views to one box for each object.

Two boxes from different views show the same object if they agree inside the region that both views
see. So a piece that a seam cuts off matches the whole object in the next tile, or its next piece,
while a small object in front of a large one of its class stays apart. View 0 is the whole picture.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.core import boxes as box
from pipeline.core.boxes import Array
from pipeline.core.records import Detections

#: Weaker boxes change no other box, so a result above this does not depend on the score floor.
VOTING_SCORE = 0.05
_SAME_OBJECT_IOU = 0.5
_SEAM_MARGIN = 0.05  # a side this near a seam, as a share of the tile, was cut by it
_UNFINISHED = 0.5  # scales the score of an object that reaches a seam and is not seen beyond it
_BEST_VOTES = 0.25  # the extra weight of an object's best score, in its mean over the tiles


class _Pieces(NamedTuple):
    """Every view's boxes, in the picture's pixels and in order of view."""

    boxes: Array  # [P, 4]
    scores: Array  # [P]
    classes: Array  # [P]
    views: Array  # [P]
    cut: Array  # [P, 4] whether each side lies on a seam


def merge_views(found: Sequence[Detections], windows: Array, floor: float) -> Detections:
    """`found` holds the detections in each of `windows` [V, 4], in that window's own pixels."""
    pieces = _pieces(found, windows)
    voters, owners, leaders = _group(pieces, _agreeing(pieces, windows))
    voting = _Pieces(*(column[voters] for column in pieces))
    boxes, unfinished = _joined_boxes(voting, owners, len(leaders))
    scores = _joined_scores(voting, owners, boxes, windows) * np.where(unfinished, _UNFINISHED, 1)
    scores = scores.astype(np.float32)
    order = np.argsort(-scores, kind="stable")
    order = order[(scores[order] >= floor) & (box.area(boxes[order]) > 0)]
    return Detections(
        boxes[order].astype(np.float32), scores[order], pieces.classes[leaders[order]]
    )


def _pieces(found: Sequence[Detections], windows: Array) -> _Pieces:
    views = np.repeat(np.arange(len(found)), [len(own.scores) for own in found])
    seen_in = windows[views]
    boxes = np.concatenate([own.boxes for own in found]) + seen_in[:, [0, 1, 0, 1]]
    cut = (np.abs(boxes - seen_in) < _margin(windows)) & (seen_in != windows[0])
    scores = np.concatenate([own.scores for own in found])
    return _Pieces(boxes, scores, np.concatenate([own.classes for own in found]), views, cut)


def _margin(windows: Array) -> float:
    return _SEAM_MARGIN * (windows[-1, 2:] - windows[-1, :2]).max()


def _agreeing(pieces: _Pieces, windows: Array) -> dict[int, list[int]]:
    """For each piece, those of other views that may show the same object, the likeliest first."""
    starts = np.searchsorted(pieces.views, np.arange(len(windows) + 1))
    pairs: list[tuple[float, int, int]] = []
    for view, window in enumerate(windows):
        earlier = np.flatnonzero(box.intersection(window, windows[:view]) > 0)
        mine = np.arange(starts[view], starts[view + 1])
        theirs = np.concatenate([mine[:0], *(np.arange(starts[v], starts[v + 1]) for v in earlier)])
        rows, columns = np.nonzero(pieces.classes[mine, None] == pieces.classes[theirs])
        a, b = mine[rows], theirs[columns]
        overlap = box.iou(
            _inside(pieces.boxes[a], windows[pieces.views[b]]), _inside(pieces.boxes[b], window)
        )
        same = overlap > _SAME_OBJECT_IOU
        pairs += zip(overlap[same].tolist(), a[same].tolist(), b[same].tolist(), strict=True)
    agreeing = defaultdict(list)
    for _, one, other in sorted(pairs, reverse=True):
        agreeing[one].append(other)
        agreeing[other].append(one)
    return agreeing


def _inside(boxes: Array, windows: Array) -> Array:
    return boxes.clip(windows[..., [0, 1, 0, 1]], windows[..., [2, 3, 2, 3]])


def _group(pieces: _Pieces, agreeing: dict[int, list[int]]) -> tuple[Array, Array, Array]:
    """The pieces that shape an object, the object of each, and each object's first piece.

    The best free piece starts an object and takes all that agree with it. If it is cut, the search
    goes on from the pieces that it took from other tiles. Each view has one vote.
    """
    is_cut, votes = pieces.cut.sum(1) > 0, pieces.scores >= VOTING_SCORE
    free, views = np.ones(len(votes), bool), pieces.views.tolist()
    voters: list[int] = []
    owners: list[int] = []
    leaders: list[int] = []
    for leader in np.argsort(-pieces.scores, kind="stable").tolist():
        if not free[leader]:
            continue
        free[leader] = False
        by_view, frontier = {views[leader]: leader}, [leader]
        for piece in frontier:
            for other in (other for other in agreeing.get(piece, ()) if free[other]):
                free[other] = False
                if votes[other] and views[other] not in by_view:
                    by_view[views[other]] = other
                    if is_cut[leader] and views[other]:
                        frontier.append(other)
        voters += by_view.values()
        owners += [len(leaders)] * len(by_view)
        leaders.append(leader)
    return np.array(voters, int), np.array(owners, int), np.array(leaders, int)


def _joined_boxes(pieces: _Pieces, owners: Array, count: int) -> tuple[Array, Array]:
    """Each object's box, and whether it has a side that no view sees.

    A side is the mean over the views that see it, or if none does, the farthest seam.
    """
    outwards = np.array([-1, -1, 1, 1])
    union = np.full((count, 4), -np.inf)
    np.maximum.at(union, owners, pieces.boxes * outwards)

    weights = np.where(pieces.cut, 0, pieces.scores[:, None])
    sums, totals = np.zeros((2, count, 4))
    np.add.at(sums, owners, weights * pieces.boxes)
    np.add.at(totals, owners, weights)
    return np.divide(sums, totals, out=union * outwards, where=totals > 0), (totals == 0).any(1)


def _joined_scores(pieces: _Pieces, owners: Array, boxes: Array, windows: Array) -> Array:
    """The mean over the tiles that hold the object, where one that missed it counts as 0."""
    best = np.zeros(len(boxes))
    np.maximum.at(best, owners, pieces.scores)
    # A tile holds an object if it holds all but its rim.
    rims = _SEAM_MARGIN * (boxes[:, 2:] - boxes[:, :2])
    cores = boxes + np.hstack([rims, -rims])
    could_see = np.ones(len(boxes))
    for axis in (0, 1):  # the tiles form a grid
        starts, ends = np.unique(windows[1:, [axis, axis + 2]], axis=0).T
        first = np.searchsorted(ends, cores[:, axis + 2])
        could_see *= (np.searchsorted(starts, cores[:, axis], "right") - first).clip(min=0)
    did_see = (_inside(cores[owners], windows[pieces.views]) == cores[owners]).all(1)
    total = np.bincount(owners, pieces.scores * did_see * (pieces.views > 0), len(boxes))
    return (total + _BEST_VOTES * best) / (could_see + _BEST_VOTES)
