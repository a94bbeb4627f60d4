"""What happens on either side of a network. The CPU and batched runners both work from this."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.pictures import Geometry, Picture, ResizeRule, network_input
from pipeline.core.records import Detections
from pipeline.yolov1.nms import batch_survivors, survivors, to_detections, voted
from pipeline.yolov1.spec import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

NOT_FINITE = "The network's output is not finite at this precision. Use --precision fp32."


class Processing(Protocol):
    """Subclass it, and give at least `input_shape`, `prepare` and `finish`."""

    @property
    def input_shape(self) -> tuple[int, int]:
        """The height and width of a batch. On the CPU runner, `prepare` may give any shape."""

    def prepare(self, picture: Picture) -> tuple[Array, Geometry]:
        """The network's input, [height, width, 3] in 0-255, and the picture's own geometry."""

    def finish(self, outputs: Sequence[Array], geometry: Geometry, floor: float) -> Detections:
        """One picture's detections, from the network's outputs without their batch axis."""

    @property
    def prepares_on_device(self) -> bool:
        """Whether `prepare_batch` is given, so that a GPU can decode JPEGs itself."""
        return False

    def prepare_batch(self, images: "Tensor") -> "Tensor":
        """`prepare` for upright uint8 images of one size, [N, 3, H, W], on their device."""
        raise NotImplementedError

    def finish_batch(
        self, outputs: Sequence["Tensor"], geometries: Sequence[Geometry], floor: float
    ) -> list[Detections]:
        """`finish` for a batch. Override it to do the work on the device."""
        arrays = [(o.float() if o.is_floating_point() else o).cpu().numpy() for o in outputs]
        return [
            self.finish([array[n] for array in arrays], geometry, floor)
            for n, geometry in enumerate(geometries)
        ]


@dataclass(frozen=True)
class Stretched(Processing):
    """Pictures are stretched to a square. The network gives xyxy boxes in 0-1 and class scores.

    Its outputs are [N, M, 4] and [N, M, C]. Suppression is quadratic in the boxes above the floor.
    """

    side: int
    resize: ResizeRule = "bilinear"
    nms_iou: float = 0.5
    voting_iou: float | None = None

    @property
    def input_shape(self) -> tuple[int, int]:
        return self.side, self.side

    @property
    def prepares_on_device(self) -> bool:
        return True

    def prepare(self, picture: Picture) -> tuple[Array, Geometry]:
        return network_input(picture, self.side, self.resize)

    def prepare_batch(self, images: "Tensor") -> "Tensor":
        from torch.nn.functional import interpolate

        darknet = self.resize == "darknet"
        return interpolate(
            images.float(),
            self.input_shape,
            mode="bilinear",
            align_corners=darknet,
            antialias=not darknet,
        ).permute(0, 2, 3, 1)

    def finish(self, outputs: Sequence[Array], geometry: Geometry, floor: float) -> Detections:
        boxes, scores = outputs
        cells, classes = np.nonzero(scores >= floor)
        best = survivors(boxes[cells], scores[cells, classes], classes, self.nms_iou)
        kept, classes = cells[best], classes[best]
        placed = (
            voted(boxes, scores, kept, classes, self.voting_iou) if self.voting_iou else boxes[kept]
        )
        return to_detections(placed, scores[kept, classes], classes, geometry)

    def finish_batch(
        self, outputs: Sequence["Tensor"], geometries: Sequence[Geometry], floor: float
    ) -> list[Detections]:
        import torch

        boxes, scores = outputs
        row, kept, label = batch_survivors(boxes, scores, floor, self.nms_iou)
        placed = boxes[row, kept]
        if self.voting_iou:
            counts = torch.bincount(row, minlength=len(boxes)).tolist()
            images = zip(boxes, scores, kept.split(counts), label.split(counts), strict=True)
            placed = torch.cat([voted(*image, self.voting_iou) for image in images])
        columns = row, placed, scores[row, kept, label], label
        rows, all_boxes, all_scores, classes = (column.cpu().numpy() for column in columns)
        edges = np.searchsorted(rows, np.arange(len(geometries) + 1)).tolist()
        return [
            to_detections(all_boxes[own], all_scores[own], classes[own], geometry)
            for own, geometry in zip(map(slice, edges, edges[1:]), geometries, strict=True)
        ]


def processing_of(spec: ModelSpec) -> Stretched:
    """A YOLOv1's."""
    return Stretched(spec.input_size, spec.resize, spec.nms_iou, spec.voting_iou)
