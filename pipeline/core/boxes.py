"""Box arithmetic. Boxes are `xyxy`, zero-based and continuous, unless a name says otherwise.

`area`, `intersection` and `iou` use only operators and `clip`, so the same code serves NumPy
arrays and torch tensors. They broadcast over every axis but the last.
"""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
ArrayOrTensor = TypeVar("ArrayOrTensor", bound=Any)


def area(boxes: ArrayOrTensor) -> ArrayOrTensor:
    sides = (boxes[..., 2:] - boxes[..., :2]).clip(min=0)
    return sides[..., 0] * sides[..., 1]


def intersection(a: ArrayOrTensor, b: ArrayOrTensor) -> ArrayOrTensor:
    width = a[..., 2].clip(max=b[..., 2]) - a[..., 0].clip(min=b[..., 0])
    height = a[..., 3].clip(max=b[..., 3]) - a[..., 1].clip(min=b[..., 1])
    return width.clip(min=0) * height.clip(min=0)


def iou(a: ArrayOrTensor, b: ArrayOrTensor) -> ArrayOrTensor:
    shared = intersection(a, b)
    return shared / (area(a) + area(b) - shared).clip(min=1e-12)


def as_boxes(values: ArrayLike) -> Array:
    """Any sequence of four numbers per box, the empty one too, as float64 [K, 4]."""
    return np.asarray(values, np.float64).reshape(-1, 4)


def from_voc(corners: Array) -> Array:
    """VOC counts pixels from 1 and includes both ends. After this shift, IoU needs no +1."""
    return corners - (1, 1, 0, 0)


def to_voc(boxes: Array) -> Array:
    return boxes + np.array([1, 1, 0, 0])


def to_xywh(boxes: Array) -> Array:
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def to_cxcywh(boxes: Array) -> Array:
    return np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])


def extent(width: float, height: float) -> Array:
    """The factor between boxes in 0-1 and boxes in pixels."""
    return np.array([width, height, width, height], np.float64)


def mirror(boxes_norm: Array, axis: int) -> Array:
    """Flip boxes in 0-1 left to right (axis 0) or top to bottom (axis 1)."""
    mirrored = boxes_norm.copy()
    mirrored[:, [axis, axis + 2]] = 1 - boxes_norm[:, [axis + 2, axis]]
    return mirrored
