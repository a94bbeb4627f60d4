"""The CPU runner: each thread takes one picture from its bytes to its boxes.

One image per core beats one batch across cores, and makes a result independent of its batch.
Decoding, the network and NMS all release the GIL.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.errors import ImageError, LookonceError
from pipeline.core.pictures import Geometry, Picture, network_input
from pipeline.core.records import Detections, Prediction
from pipeline.yolov1.nms import suppress, to_detections
from pipeline.yolov1.spec import ModelSpec

#: Pixels [1, side, side, 3] to a graph's outputs. Threads call it at once.
Runner = Callable[[Array], Sequence[Array]]

NOT_FINITE = "The network's output is not finite at this precision. Use --precision fp32."


class CpuDetector:
    def __init__(self, spec: ModelSpec, run: Runner, threads: int) -> None:
        self._spec, self._run = spec, run
        self._pool = ThreadPoolExecutor(threads)

    def predict(
        self, pictures: Sequence[Picture], floor: float
    ) -> Iterator[Prediction | ImageError]:
        return self._pool.map(partial(self._predict_one, floor=floor), pictures)

    def _predict_one(self, picture: Picture, floor: float) -> Prediction | ImageError:
        try:
            pixels, geometry = network_input(picture, self._spec.input_size, self._spec.resize)
        except ImageError as error:
            return error
        boxes, scores = self._run(pixels[None])
        return Prediction(geometry, detections_of(boxes[0], scores[0], geometry, floor, self._spec))


def detections_of(
    boxes: Array, scores: Array, geometry: Geometry, floor: float, spec: ModelSpec
) -> Detections:
    """One image's decoded grid, boxes [M, 4] and scores [M, C], as its final detections."""
    if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
        raise LookonceError(NOT_FINITE)
    _, kept, classes = suppress(boxes[None], scores[None], floor, spec.nms_iou)
    return to_detections(boxes[kept], scores[kept, classes], classes, geometry)
