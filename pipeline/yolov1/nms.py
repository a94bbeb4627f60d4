"""Greedy per-class non-maximum suppression, for one image on a CPU or a batch on a GPU."""

from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.core import boxes as box
from pipeline.core.boxes import Array
from pipeline.core.pictures import Geometry
from pipeline.core.records import Detections

if TYPE_CHECKING:
    from torch import Tensor

_PAIRS_AT_ONCE = 1 << 26
_VOTING_SCORE = 0.02


def survivors(boxes: Array, scores: Array, classes: Array, max_iou: float) -> Array:
    """Which of one image's boxes [K, 4] survive, by index, the best first."""
    import cv2

    order = np.argsort(-scores, kind="stable")
    xywh, classes = box.to_xywh(boxes[order].astype(np.float64)), classes[order]
    # OpenCV sorts scores as float32 and drops those of 0, so it is given ranks.
    ranks, kept = np.arange(len(order), 0, -1, dtype=np.float32), np.zeros(len(order), bool)
    for label in set(classes.tolist()):
        (own,) = np.nonzero(classes == label)
        kept[own[cv2.dnn.NMSBoxes(xywh[own], ranks[own], 0, max_iou)]] = True  # type: ignore[arg-type]
    return order[kept]


def batch_survivors(
    boxes: "Tensor", scores: "Tensor", floor: float, max_iou: float
) -> tuple["Tensor", "Tensor", "Tensor"]:
    """The (image, box, class) indices that survive, for boxes [N, M, 4] and scores [N, M, C].

    Every class of an image shares its M boxes, so overlaps are computed once. Then, for all images
    and classes together, a box is dropped if a better box that is itself kept overlaps it.
    Repeating that until nothing changes gives exactly the greedy result, with no loop over boxes.
    """
    import torch

    candidate = scores >= floor
    (used,) = torch.where(candidate.any(2).any(0))
    boxes, scores, candidate = boxes[:, used], scores[:, used], candidate[:, used]
    overlaps = box.iou(boxes[:, :, None], boxes[:, None]) > max_iou
    earlier = used[:, None] < used

    images, classes = torch.where(candidate.sum(1) > 1)
    step = max(1, _PAIRS_AT_ONCE // max(1, len(used) ** 2))
    for start in range(0, len(images), step):
        image, label = images[start : start + step], classes[start : start + step]
        score, allowed = scores[image, :, label], candidate[image, :, label]
        mine, theirs = score[:, :, None], score[:, None]
        beats = overlaps[image] & ((mine > theirs) | ((mine == theirs) & earlier))
        kept = allowed
        while True:
            still_kept = allowed & ~(beats & kept[:, :, None]).any(1)
            if (still_kept == kept).all():
                break
            kept = still_kept
        candidate[image, :, label] = kept
    image, position, label = torch.where(candidate)
    return image, used[position], label


def voted(boxes: Any, scores: Any, kept: Any, classes: Any, min_iou: float) -> Any:
    """One image's kept boxes, each the mean of those that overlap it, by their scores squared.

    Weak boxes have no vote, so that the result does not depend on the score floor.
    """
    own, weight = boxes[kept], scores[kept, classes][:, None] ** 2
    strong = (scores >= _VOTING_SCORE).any(1)
    voters, votes = boxes[strong], scores[strong][:, classes].T
    votes = votes**2 * (votes >= _VOTING_SCORE) * (box.iou(own[:, None], voters) > min_iou)
    weight = weight * (weight < _VOTING_SCORE**2) + 1e-12  # if strong, it is among the voters
    total = (votes[:, :, None] * voters).sum(1) + weight * own
    return total / (votes.sum(1)[:, None] + weight)


def to_detections(
    boxes_norm: Array, scores: Array, classes: Array, geometry: Geometry
) -> Detections:
    """One image's survivors in its own pixels. Boxes are clipped only now, as Darknet does."""
    boxes = (boxes_norm.clip(0, 1) * box.extent(geometry.width, geometry.height)).astype(np.float32)
    order = np.argsort(-scores, kind="stable")
    order = order[box.area(boxes[order]) > 0]
    return Detections(boxes[order], scores[order], classes[order])
