"""The paper's loss and the tuned one. Each returns its terms by name, as means over images."""

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import generalized_box_iou_loss

from pipeline.core import boxes as box
from pipeline.yolov1.assignment import IGNORED
from pipeline.yolov1.grid import Cells, Targets, activate, cell_boxes, cell_corners, split
from pipeline.yolov1.spec import ModelSpec

COORDINATE_WEIGHT = 5.0
NO_OBJECT_WEIGHT = 0.5
GIOU_WEIGHT = 2.0
CELL_WEIGHT = 2.5  # of the only cell that learns an object, against 1 for an empty cell
_LARGEST_OUTPUT = 1e6  # squared twice, as a box's area is, this still fits float32


def paper_loss(grid: Tensor, targets: Targets, spec: ModelSpec) -> dict[str, Tensor]:
    """Equation 3 of the paper. The network predicts roots, so no root of a prediction is taken."""
    cells = activate(_bounded(grid, spec), spec)
    wanted = _as_cell_values(targets, spec)
    responsible, iou = _responsible(cells, targets, spec)
    occupied = targets.classes >= 0
    one_hot = functional.one_hot(targets.classes[occupied], len(spec.classes))
    errors = (torch.cat([cells.offsets, cells.root_sizes], 3) - wanted)[responsible].square()
    terms = {
        "centre": COORDINATE_WEIGHT * errors[:, :2].sum(),
        "size": COORDINATE_WEIGHT * errors[:, 2:].sum(),
        "object": (cells.confidence - iou)[responsible].square().sum(),
        "no_object": NO_OBJECT_WEIGHT * cells.confidence[~responsible].square().sum(),
        "class": (cells.classes[occupied] - one_hot).square().sum(),
    }
    return {name: term / len(grid) for name, term in terms.items()}


def tuned_loss(grid: Tensor, targets: Targets, spec: ModelSpec) -> dict[str, Tensor]:
    """GIoU for boxes, and cross-entropy for classes and for confidence against the IoU."""
    raw = _bounded(grid, spec)
    cells = activate(raw, spec)
    responsible, iou = _responsible(cells, targets, spec)
    occupied = targets.classes >= 0
    # Large objects get more cells. This keeps them from drowning out the small ones.
    weight = CELL_WEIGHT * targets.share[occupied].sqrt()
    if_there = weight * targets.certainty[occupied]
    boxes = cell_boxes(cells, spec.grid)[responsible]
    confidence = functional.binary_cross_entropy_with_logits(
        raw.confidence, iou * responsible * targets.certainty[..., None], reduction="none"
    )
    classes = functional.cross_entropy(
        raw.classes[occupied], targets.classes[occupied], reduction="none"
    )
    terms = {
        "box": GIOU_WEIGHT * if_there @ generalized_box_iou_loss(boxes, targets.boxes[occupied]),
        "object": weight @ confidence[responsible],
        "no_object": confidence[~responsible & (targets.classes != IGNORED)[..., None]].sum(),
        "class": if_there @ classes,
    }
    return {name: term / len(grid) for name, term in terms.items()}


def _bounded(grid: Tensor, spec: ModelSpec) -> Cells:
    return split(grid.float().clamp(-_LARGEST_OUTPUT, _LARGEST_OUTPUT), spec)


def _as_cell_values(targets: Targets, spec: ModelSpec) -> Tensor:
    """True boxes as a cell would predict them: [N, S*S, 1, (x, y, root width, root height)]."""
    low, high = targets.boxes[:, :, None, :2], targets.boxes[:, :, None, 2:]
    offsets = (low + high) / 2 * spec.grid - cell_corners(spec.grid, low.device)
    return torch.cat([offsets, (high - low).sqrt()], 3)


@torch.no_grad()
def _responsible(cells: Cells, targets: Targets, spec: ModelSpec) -> tuple[Tensor, Tensor]:
    """Which of each occupied cell's boxes answers for its object, and every box's IoU with it.

    The box with the highest IoU does. If none overlaps, the nearest does, as in Darknet.
    """
    boxes, true_boxes = cell_boxes(cells, spec.grid), targets.boxes[:, :, None]
    iou = box.iou(boxes, true_boxes)
    low, high = (boxes - true_boxes).chunk(2, 3)
    distance = (((low + high) / 2).square() + (high - low).square()).sum(3)
    best = torch.where(iou.amax(2) > 0, iou.argmax(2), distance.argmin(2))
    chosen = best[..., None] == torch.arange(spec.boxes, device=best.device)
    return chosen & (targets.classes >= 0)[..., None], iou
