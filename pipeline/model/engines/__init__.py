"""Engines: encoded images in, detections out, on one device at one precision."""

from collections.abc import Iterator, Sequence
from typing import Literal, Protocol

from pipeline.core.errors import ImageError, UsageError
from pipeline.core.records import Prediction
from pipeline.model.files import ModelFile

Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]
#: Raise it when the same model would give another int8 graph. Cached graphs and features follow it.
INT8_GRAPH_VERSION = 3


class Engine(Protocol):
    def predict(self, images: Sequence[bytes], floor: float) -> Iterator[Prediction | ImageError]:
        """A result per image, in order, down to score `floor`. Threads may call this at once."""


def choose_precision(model: ModelFile, device: Device, precision: Precision) -> Precision:
    if precision == "auto":
        return "fp16" if device == "cuda" else "int8" if model.card.int8_is_safe else "fp32"
    if precision == "int8" and device == "cuda":
        raise UsageError("int8 runs on CPUs only. Add --device cpu, or use --precision fp16.")
    if precision == "fp16" and device == "cpu":
        raise UsageError("fp16 runs on GPUs only. On CPUs use --precision int8, bf16 or fp32.")
    if precision == "int8" and not model.card.calibration:
        raise UsageError(
            f"{model.id} has no int8 calibration. Use --precision fp32, "
            "or import it again with --calibrate IMAGES."
        )
    return precision


def create_engine(model: ModelFile, device: Device, precision: Precision, threads: int) -> Engine:
    """Imports only what this engine needs: int8 never loads torch once it has been compiled."""
    from pipeline.model.engines.cpu import CpuEngine

    if precision == "int8":
        from pipeline.model.engines.int8 import Int8Runner, compiled_detector

        return CpuEngine(model.spec, Int8Runner(compiled_detector(model), threads), threads)

    from pipeline.model.engines.graph import TorchRunner, detector
    from pipeline.model.weights import load_network

    graph = detector(load_network(model))
    if device == "cpu":
        return CpuEngine(model.spec, TorchRunner(graph, precision), threads)

    from pipeline.model.engines.cuda import CudaEngine

    return CudaEngine(model.spec, graph, precision, threads)
