"""Keeping the classes that a fine-tuning set does not show, by learning from the starting model."""

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import generalized_box_iou_loss

from pipeline.yolov1.assignment import EMPTY, IGNORED
from pipeline.yolov1.grid import Targets, activate, cell_boxes, split
from pipeline.yolov1.losses import CELL_WEIGHT, GIOU_WEIGHT
from pipeline.yolov1.spec import ModelSpec

_LEAST_SCORE = 0.01


def retention_loss(
    grid: Tensor, start_grid: Tensor, targets: Targets, spec: ModelSpec, unshown: tuple[int, ...]
) -> tuple[Tensor, Targets]:
    """How far `grid` has moved from `start_grid` where that saw one of the `unshown` classes.

    Also returns the targets with those cells ignored: nobody labelled these classes, so the lack of
    a label there does not mean background.
    """
    raw = split(grid, spec)
    now, before = activate(raw, spec), activate(split(start_grid, spec), spec)
    scores = before.confidence * before.classes[..., list(unshown)].sum(2, keepdim=True)
    held = (scores.amax(2) > _LEAST_SCORE) & (targets.classes == EMPTY)
    scores = scores[held]
    confidence = functional.binary_cross_entropy_with_logits(
        raw.confidence[held], scores, reduction="sum"
    )
    classes = functional.cross_entropy(raw.classes[held], before.classes[held], reduction="none")
    boxes = generalized_box_iou_loss(*(cell_boxes(c, spec.grid)[held] for c in (now, before)))
    rest = scores.amax(1) @ classes + GIOU_WEIGHT * (scores * boxes).sum()
    ignoring = targets._replace(classes=torch.where(held, IGNORED, targets.classes))
    return (confidence + CELL_WEIGHT * rest) / len(grid), ignoring
