"""Running an int8 graph with OpenVINO."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.digest import fingerprint
from pipeline.core.helper import Helper
from pipeline.model.engines.quiet_openvino import openvino
from pipeline.model.files import ModelFile
from pipeline.storage.cache import cached

_GRAPH_VERSION = 1  # raise it when `quantise.py` would build another graph from the same model


class Int8Runner:
    def __init__(self, graph: Any, threads: int) -> None:
        """`graph` is an OpenVINO model or the path of one."""
        settings = {
            "NUM_STREAMS": threads,
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,  # actors that share a node would pin the same cores
            "INFERENCE_PRECISION_HINT": "f32",  # or some nodes would use bf16 and others not
        }
        self._compiled = openvino.Core().compile_model(graph, "CPU", settings)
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
    """The model as an OpenVINO graph, built once per machine."""

    def build(folder: Path) -> None:
        # In a process of its own, so that the actor never holds torch's memory.
        with Helper() as helper:
            helper.call("pipeline.model.engines.quantise:save_int8_detector", model, folder)

    name = fingerprint(model.content, model.card.calibration, openvino.__version__, _GRAPH_VERSION)
    return cached("engines", name, build) / "graph.xml"
