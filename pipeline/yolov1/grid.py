"""YOLOv1's grid: from a network's output to boxes, and from true boxes to per-cell targets.

N images, S cells a side, B boxes per cell, C classes. Cells are flattened row by row, and all
coordinates are fractions of the image.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.yolov1.assignment import Objects, assign_cells
from pipeline.yolov1.spec import ModelSpec


class Cells(NamedTuple):
    """A grid's values after the output activation."""

    offsets: Tensor  # [N, S*S, B, 2] centre from the cell's top left corner, in cells
    root_sizes: Tensor  # [N, S*S, B, 2]
    confidence: Tensor  # [N, S*S, B]
    classes: Tensor  # [N, S*S, C]


class Targets(NamedTuple):
    boxes: Tensor  # [N, S*S, 4] the object that each cell learns
    classes: Tensor  # [N, S*S] its class, or `EMPTY`, or `IGNORED`
    share: Tensor  # [N, S*S] 1 / the number of cells that learn the same object
    certainty: Tensor  # [N, S*S] that the object is there at all

    def to(self, device: torch.device) -> "Targets":
        return Targets(*(tensor.to(device, non_blocking=True) for tensor in self))


def split(grid: Tensor, spec: ModelSpec) -> Cells:
    """The raw values of a grid [N, S, S, 5B+C], before any activation."""
    cells = grid.float().flatten(1, 2)
    boxes = cells[..., : 5 * spec.boxes].unflatten(2, (spec.boxes, 5))
    return Cells(boxes[..., :2], boxes[..., 2:4], boxes[..., 4], cells[..., 5 * spec.boxes :])


def activate(raw: Cells, spec: ModelSpec) -> Cells:
    if spec.activation == "linear":
        return raw
    # Offsets stay unbounded, because cells near an object's centre predict it too.
    return Cells(
        raw.offsets + 0.5,
        raw.root_sizes.sigmoid(),
        raw.confidence.sigmoid(),
        raw.classes.softmax(2),
    )


def cell_corners(side: int, device: torch.device) -> Tensor:
    """Each cell's (column, row), as [S*S, 1, 2]."""
    steps = torch.arange(side, device=device, dtype=torch.float32)
    return torch.stack([steps.repeat(side), steps[:, None].expand(side, side).flatten()], 1)[
        :, None
    ]


def cell_boxes(cells: Cells, side: int) -> Tensor:
    """Boxes [N, S*S, B, 4]."""
    centres = (cell_corners(side, cells.offsets.device) + cells.offsets) / side
    half = cells.root_sizes * cells.root_sizes / 2
    return torch.cat([centres - half, centres + half], 3)


def decode(grid: Tensor, spec: ModelSpec) -> tuple[Tensor, Tensor]:
    """Boxes [N, S*S*B, 4] and class scores [N, S*S*B, C]: confidence times class probability."""
    cells = activate(split(grid, spec), spec)
    scores = cells.confidence[..., None] * cells.classes[:, :, None]
    return cell_boxes(cells, spec.grid).flatten(1, 2), scores.flatten(1, 2)


def encode(objects: Sequence[Objects], side: int, radius: float = 0) -> Targets:
    return Targets(*map(torch.from_numpy, assign_cells(objects, side, radius)))
