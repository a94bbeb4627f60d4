"""Running an export on CPUs. OpenVINO reads ONNX files as well as its own."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.errors import ImageError, UsageError
from pipeline.core.pictures import Geometry, Picture
from pipeline.core.records import Prediction
from pipeline.core.threads import chunks
from pipeline.detectors import Detector, Precision
from pipeline.detectors.cpu import CpuDetector, Runner, require_finite
from pipeline.detectors.engine import OpenVinoRunner
from pipeline.detectors.exported.letterbox import Letterboxed
from pipeline.detectors.processing import Processing
from pipeline.detectors.quiet_openvino import openvino

_SHAPES_KEPT = 16


def open_on_cpu(
    files: Sequence[Path],
    processing: Letterboxed,
    precision: Precision,
    threads: int,
    *,
    per_shape: bool,
) -> Detector:
    """With `per_shape`, a dynamic graph is compiled again for each shape that it meets."""
    spec = processing.spec
    shape = (spec.fixed_batch or 1, spec.height, spec.width, 3)

    def compiled(shape: tuple[int, ...]) -> Runner:
        try:
            graph = _taking_pixels(openvino.Core().read_model(*files))
            if per_shape and spec.stride:
                graph.reshape(shape)
            return OpenVinoRunner(graph, threads, precision, shape)
        except RuntimeError as error:
            reason = str(error).strip().splitlines()[-1]
            raise UsageError(
                f"OpenVINO cannot run {processing.called}: {reason.rstrip('.')}. Export it again."
            ) from error

    if per_shape and spec.stride:
        kept = lru_cache(_SHAPES_KEPT)(compiled)
        kept(shape)
        return CpuDetector(processing, lambda pixels: kept(pixels.shape)(pixels), threads)
    if shape[0] > 1:
        return FixedBatchDetector(processing, compiled(shape), threads, shape[0])
    return CpuDetector(processing, compiled(shape), threads)


def _taking_pixels(graph: Any) -> Any:
    """From uint8 [N, height, width, 3] to float32, whatever the file's own types are."""
    steps = openvino.preprocess.PrePostProcessor(graph)
    steps.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
    steps.input().model().set_layout(openvino.Layout("NCHW"))
    steps.input().preprocess().convert_element_type(openvino.Type.f32).scale(255.0)
    steps.output().tensor().set_element_type(openvino.Type.f32)
    return steps.build()


class FixedBatchDetector:
    """For a graph that takes exactly `size` images. Each thread fills and runs a batch."""

    def __init__(self, processing: Processing, run: Runner, threads: int, size: int) -> None:
        self._processing, self._run, self._size = processing, run, size
        self._pool = ThreadPoolExecutor(threads)

    def predict(
        self, pictures: Sequence[Picture], floor: float
    ) -> Iterator[Prediction | ImageError]:
        work = partial(self._predict_batch, floor=floor)
        return chain.from_iterable(self._pool.map(work, chunks(pictures, self._size)))

    def _predict_batch(
        self, pictures: list[Picture], floor: float
    ) -> list[Prediction | ImageError]:
        pixels = np.zeros((self._size, *self._processing.input_shape, 3), np.uint8)
        prepared: list[Geometry | ImageError] = []
        for n, picture in enumerate(pictures):
            try:
                pixels[n], geometry = self._processing.prepare(picture)
                prepared.append(geometry)
            except ImageError as error:
                prepared.append(error)
        outputs = self._run(pixels)
        require_finite(outputs)
        return [
            one
            if isinstance(one, ImageError)
            else Prediction(one, self._processing.finish([o[n] for o in outputs], one, floor))
            for n, one in enumerate(prepared)
        ]
