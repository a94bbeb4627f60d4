"""Running an int8 graph with OpenVINO."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.digest import fingerprint
from pipeline.core.helper import Helper
from pipeline.detectors import INT8_GRAPH_VERSION
from pipeline.detectors.quiet_openvino import openvino
from pipeline.storage.cache import cached
from pipeline.yolov1.files import ModelFile

SETTINGS = {
    "ENABLE_CPU_PINNING": False,  # actors that share a node would pin the same cores
    "INFERENCE_PRECISION_HINT": "f32",  # or some nodes would use bf16 and others not
    "SNIPPETS_MODE": "DISABLE",  # snippets keep shortcuts from fusing into convolutions
}


class Int8Runner:
    def __init__(self, graph: Any, threads: int) -> None:
        """`graph` is an OpenVINO model, or the path of a compiled one."""
        core = openvino.Core()
        settings = SETTINGS | {"NUM_STREAMS": threads, "INFERENCE_NUM_THREADS": threads}
        if isinstance(graph, Path):
            # The compiled model reads its weights from this mapping for as long as it lives.
            self._stored = openvino.Tensor(np.memmap(graph, mode="c"), shared_memory=True)
            self._compiled = core.import_model(self._stored, "CPU", settings)
        else:
            self._compiled = core.compile_model(graph, "CPU", settings)
        self._own = threading.local()
        port = self._compiled.input()
        self._dtype = port.element_type.to_dtype()
        # Two threads that make OpenVINO's very first call together can deadlock on the GIL.
        self(np.zeros(tuple(port.shape)))

    def __call__(self, pixels: Array) -> Sequence[Array]:
        if not hasattr(self._own, "request"):
            self._own.request = self._compiled.create_infer_request()
        return self._own.request.infer([np.ascontiguousarray(pixels, self._dtype)]).to_tuple()


def compiled_detector(model: ModelFile) -> Path:
    """The model compiled for this kind of CPU, once per machine."""

    def build(path: Path) -> None:
        # In a process of its own, so that the actor never holds torch's or the compiler's memory.
        with Helper() as helper:
            helper.call("pipeline.detectors.quantise:save_int8_detector", model, path)

    core = openvino.Core()
    cpu = [
        core.get_property("CPU", key) for key in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
    ]
    versions = openvino.__version__, INT8_GRAPH_VERSION
    return cached(
        "engines", fingerprint(model.content, model.card.calibration, cpu, versions), build
    )
