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
from pipeline.core.pictures import Picture
from pipeline.core.records import Prediction
from pipeline.detectors.processing import NOT_FINITE, Processing

#: Pixels [1, height, width, 3] to a graph's outputs. Threads call it at once.
Runner = Callable[[Array], Sequence[Array]]


class CpuDetector:
    def __init__(self, processing: Processing, run: Runner, threads: int) -> None:
        self._processing, self._run = processing, run
        self._pool = ThreadPoolExecutor(threads)

    def predict(
        self, pictures: Sequence[Picture], floor: float
    ) -> Iterator[Prediction | ImageError]:
        return self._pool.map(partial(self._predict_one, floor=floor), pictures)

    def _predict_one(self, picture: Picture, floor: float) -> Prediction | ImageError:
        try:
            pixels, geometry = self._processing.prepare(picture)
        except ImageError as error:
            return error
        outputs = [output[0] for output in self._run(pixels[None])]
        require_finite(outputs)
        return Prediction(geometry, self._processing.finish(outputs, geometry, floor))


def require_finite(outputs: Sequence[Array]) -> None:
    if not all(np.isfinite(output).all() for output in outputs):
        raise LookonceError(NOT_FINITE)
