"""Running an export on CPUs. OpenVINO reads ONNX files as well as its own."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.errors import ImageError, UsageError
from pipeline.core.pictures import Geometry, Picture
from pipeline.core.records import Prediction
from pipeline.core.threads import chunks
from pipeline.detectors import Detector, Precision
from pipeline.detectors.cpu import CpuDetector, Runner, require_finite
from pipeline.detectors.engine import OpenVinoRunner
from pipeline.detectors.exported.letterbox import Letterboxed
from pipeline.detectors.exported.model import cpu_has
from pipeline.detectors.processing import Processing
from pipeline.detectors.quiet_openvino import openvino

_SHAPES_KEPT = 16
_CAMERA_SIZES = ((4, 3), (3, 2), (16, 9))


def open_on_cpu(
    files: Sequence[Path], processing: Letterboxed, precision: Precision, threads: int
) -> Detector:
    spec = processing.spec
    shape = (spec.fixed_batch or 1, spec.height, spec.width, 3)
    compiled = partial(_through_openvino, files, precision, threads)
    try:
        if precision == "int8" and files[0].suffix == ".onnx":
            run = _through_onnx_runtime(files[0])
        elif precision == "int8" and spec.stride and cpu_has("amx_int8"):
            # There, OpenVINO crashes on int8 graphs of dynamic shape.
            run = _by_shape(compiled, processing, dynamic=None)
        elif spec.stride and not spec.fixed_batch:
            run = _by_shape(compiled, processing, dynamic=compiled(shape))
        else:
            run = compiled(shape)
    except RuntimeError as error:
        reason = str(error).strip().splitlines()[-1].rstrip(".")
        raise UsageError(
            f"{processing.called} cannot be run: {reason}. Export it again."
        ) from error
    if shape[0] > 1:
        return FixedBatchDetector(processing, run, threads, shape[0])
    return CpuDetector(processing, run, threads)


def _through_openvino(
    files: Sequence[Path],
    precision: Precision,
    threads: int,
    shape: tuple[int, ...],
    static: bool = False,
) -> Runner:
    """An OpenVINO folder is compiled as `predict` compiles it, so that it rounds the same way."""
    steps = openvino.preprocess.PrePostProcessor(openvino.Core().read_model(*files))
    steps.input().tensor().set_layout(openvino.Layout("NHWC"))
    steps.input().model().set_layout(openvino.Layout("NCHW"))
    steps.output().tensor().set_element_type(openvino.Type.f32)
    if precision != "bf16":  # which would round the division too
        steps.input().tensor().set_element_type(openvino.Type.u8)
        steps.input().preprocess().convert_element_type(openvino.Type.f32).scale(255.0)
    graph = steps.build()
    if static:
        graph.reshape(shape)
    floats: Precision = "bf16" if precision != "fp32" and cpu_has("avx512_bf16") else "fp32"
    snippets = files[0].suffix != ".onnx"
    run = OpenVinoRunner(graph, threads, floats, shape, snippets=snippets, borrowed=True)
    return (lambda pixels: run(pixels / np.float32(255))) if precision == "bf16" else run


def _by_shape(
    compiled: Callable[..., Runner], processing: Letterboxed, dynamic: Runner | None
) -> Runner:
    """Cameras' shapes each get a static graph when first met, which is a quarter faster.

    Other shapes go to `dynamic`. Without it, they are compiled too.
    """
    static, lock = lru_cache(_SHAPES_KEPT)(partial(compiled, static=True)), threading.Lock()
    places = (processing.place(*size) for wide in _CAMERA_SIZES for size in (wide, wide[::-1]))
    usual = {(at.top + at.height + at.bottom, at.left + at.width + at.right) for at in places}

    def run(pixels: Array) -> Sequence[Array]:
        if dynamic and pixels.shape[1:3] not in usual:
            return dynamic(pixels)
        with lock:
            runner = static(pixels.shape)
        return runner(pixels)

    return run


def _through_onnx_runtime(path: Path) -> Runner:
    """For int8 ONNX files. OpenVINO's reading of them moves scores by as much as 0.17."""
    from pipeline.detectors.exported.quiet_onnxruntime import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda pixels: session.run(None, {name: pixels.transpose(0, 3, 1, 2) / np.float32(255)})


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
