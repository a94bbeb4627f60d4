"""Either side of an exported YOLO: letterboxing, and from its output to detections.

Sizes, padding, resampling and suppression follow the defaults of Ultralytics' `predict`.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from pipeline.core.boxes import Array, extent
from pipeline.core.pictures import Geometry, Picture
from pipeline.core.records import Detections
from pipeline.detectors.exported.graphs import shape_text
from pipeline.detectors.exported.metadata import ROW_LENGTH, ExportSpec, unknown_layout
from pipeline.detectors.processing import Processing
from pipeline.yolov1.nms import survivors, to_detections

if TYPE_CHECKING:
    from torch import Tensor

GREY = 114
NMS_IOU = 0.7
MAX_DETECTIONS = 300


class Placement(NamedTuple):
    """A picture's size in the network's input, and the padding around it."""

    width: int
    height: int
    left: int
    right: int
    top: int
    bottom: int


class Letterboxed(Processing):
    def __init__(self, spec: ExportSpec, called: str, *, rectangular: bool) -> None:
        """`rectangular` pads a dynamic graph's input only to a multiple of its stride."""
        self.spec, self.called = spec, called
        self._stride = spec.stride if rectangular else None
        numbers = {name: number for number, name in enumerate(spec.classes)}
        self._class_numbers = np.array([numbers[name] for name in spec.names])
        cv2.setNumThreads(1)  # each core already has a picture of its own

    @property
    def input_shape(self) -> tuple[int, int]:
        return self.spec.height, self.spec.width

    @property
    def prepares_on_device(self) -> bool:
        return True

    def place(self, width: int, height: int) -> Placement:
        scale = min(self.spec.width / width, self.spec.height / height)
        width, height = max(1, round(width * scale)), max(1, round(height * scale))
        across, down = self.spec.width - width, self.spec.height - height
        if self._stride:
            across, down = across % self._stride, down % self._stride
        left, top = across // 2, down // 2
        return Placement(width, height, left, across - left, top, down - top)

    def prepare(self, picture: Picture) -> tuple[Array, Geometry]:
        image, geometry = picture.decode()  # whole: a JPEG decoded small gives other boxes
        at = self.place(geometry.width, geometry.height)
        pixels = cv2.resize(np.asarray(image), at[:2], interpolation=cv2.INTER_LINEAR)
        padding = at.top, at.bottom, at.left, at.right
        return cv2.copyMakeBorder(pixels, *padding, cv2.BORDER_CONSTANT, value=[GREY] * 3), geometry

    def prepare_batch(self, images: "Tensor") -> "Tensor":
        from torch.nn.functional import interpolate, pad

        at = self.place(images.shape[3], images.shape[2])
        resized = interpolate(images.float(), (at.height, at.width), mode="bilinear")
        return pad(resized, (at.left, at.right, at.top, at.bottom), value=GREY).permute(0, 2, 3, 1)

    def finish(self, outputs: Sequence[Array], geometry: Geometry, floor: float) -> Detections:
        [output] = outputs
        if self._is_rows(output.shape):
            rows = output[output[:, 4] >= floor]
            rows = rows[np.argsort(-rows[:, 4], kind="stable")[:MAX_DETECTIONS]]
            if not np.isin(rows[:, 5], np.arange(len(self.spec.names))).all():
                problem = "The last of its six columns is not a class number."
                raise unknown_layout(self.called, problem, len(self.spec.names))
            return self._in_picture(rows[:, :4], rows[:, 4], rows[:, 5].astype(int), geometry)
        scores = output[4:].max(0)
        candidates = output[:, scores >= floor]
        boxes, classes = candidates[:4].T, candidates[4:].argmax(0)
        return self.suppressed(boxes, scores[scores >= floor], classes, geometry)

    def finish_batch(
        self, outputs: Sequence["Tensor"], geometries: Sequence[Geometry], floor: float
    ) -> list[Detections]:
        """Only each place's best class leaves the device."""
        [output] = outputs
        if self._is_rows(output.shape[1:]):
            return super().finish_batch(outputs, geometries, floor)
        columns = (c.cpu().numpy() for c in (output[:, :4].mT, *output[:, 4:].max(1)))
        found = []
        for boxes, scores, classes, geometry in zip(*columns, geometries, strict=True):
            kept = scores >= floor
            found.append(self.suppressed(boxes[kept], scores[kept], classes[kept], geometry))
        return found

    def suppressed(
        self, cxcywh: Array, scores: Array, classes: Array, geometry: Geometry
    ) -> Detections:
        centres, halves = cxcywh[:, :2], cxcywh[:, 2:] / 2
        boxes = np.hstack([centres - halves, centres + halves])
        kept = best_after_nms(boxes, scores, classes)
        return self._in_picture(boxes[kept], scores[kept], classes[kept], geometry)

    def _is_rows(self, shape: Sequence[int]) -> bool:
        """A dynamic graph may leave its layout open until it has run."""
        classes = len(self.spec.names)
        if shape[1] != ROW_LENGTH and (self.spec.gives_rows or shape[0] != 4 + classes):
            raise unknown_layout(self.called, f"It gives {shape_text((None, *shape))}.", classes)
        return shape[1] == ROW_LENGTH

    def _in_picture(
        self, boxes: Array, scores: Array, classes: Array, geometry: Geometry
    ) -> Detections:
        at = self.place(geometry.width, geometry.height)
        boxes_norm = (boxes - extent(at.left, at.top)) / extent(at.width, at.height)
        return to_detections(boxes_norm, scores, self._class_numbers[classes], geometry)


def best_after_nms(boxes: Array, scores: Array, classes: Array) -> Array:
    """The indices of the best `MAX_DETECTIONS` boxes that greedy per-class suppression keeps.

    A box's fate depends only on better ones, so the worse are looked at only if they are needed.
    """
    order, looked_at = np.argsort(-scores, kind="stable"), 3 * MAX_DETECTIONS // 2
    while True:
        best = order[:looked_at]
        kept = survivors(boxes[best], scores[best], classes[best], NMS_IOU)
        if len(kept) >= MAX_DETECTIONS or looked_at >= len(order):
            return best[kept[:MAX_DETECTIONS]]
        looked_at *= 3
