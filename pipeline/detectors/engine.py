"""Running a graph with OpenVINO, and keeping its compiled form in this machine's cache."""

import pkgutil
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.digest import fingerprint
from pipeline.core.helper import Helper
from pipeline.detectors import Precision
from pipeline.storage.cache import cached


def engine_settings(precision: Precision, snippets: bool = False) -> dict[str, Any]:
    """Snippets fuse a transformer's attention, but keep shortcuts from fusing into convolutions."""
    return {
        "ENABLE_CPU_PINNING": False,  # actors that share a node would pin the same cores
        # Left to itself, OpenVINO would use bf16 on some nodes and not on others.
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",
        "SNIPPETS_MODE": "ENABLE" if snippets else "DISABLE",
    }


class OpenVinoRunner:
    """Runs a graph of one input, on one core for each thread that calls it."""

    def __init__(
        self,
        graph: Any,
        threads: int,
        precision: Precision = "int8",
        example_shape: Sequence[int] | None = None,
        *,
        snippets: bool = False,
        borrowed: bool = False,
    ) -> None:
        """`graph` is an OpenVINO model, or a path from `compiled_graph`.

        A graph with dynamic axes needs `example_shape`, the shape of any input that it takes.
        With `borrowed`, outputs are not copied, and last only until the same thread's next call.
        """
        from pipeline.detectors.quiet_openvino import openvino

        core = openvino.Core()
        settings = engine_settings(precision, snippets)
        settings |= {"NUM_STREAMS": threads, "INFERENCE_NUM_THREADS": threads}
        if isinstance(graph, Path):
            # The compiled model reads its weights from this mapping for as long as it lives.
            self._stored = openvino.Tensor(np.memmap(graph, mode="c"), shared_memory=True)
            self._compiled = core.import_model(self._stored, "CPU", settings)
        else:
            self._compiled = core.compile_model(graph, "CPU", settings)
        self._own, self._borrowed = threading.local(), borrowed
        port = self._compiled.input()
        self._dtype = port.element_type.to_dtype()
        # Two threads that make OpenVINO's very first call together can deadlock on the GIL.
        self(np.zeros(tuple(example_shape or port.shape)))

    def __call__(self, pixels: Array) -> Sequence[Array]:
        if not hasattr(self._own, "request"):
            self._own.request = self._compiled.create_infer_request()
        inputs = [np.ascontiguousarray(pixels, self._dtype)]
        outputs = self._own.request.infer(inputs, share_inputs=True, share_outputs=self._borrowed)
        return outputs.to_tuple()


def compiled_graph(
    key: object,
    build: str,
    *arguments: object,
    precision: Precision = "int8",
    snippets: bool = False,
) -> Path:
    """A graph compiled for this kind of CPU, once per machine.

    `build` names a `module:function` that makes an OpenVINO model from `arguments`. `key` is any
    JSON value that changes whenever that model would.
    """
    from pipeline.detectors.quiet_openvino import openvino

    settings = engine_settings(precision, snippets)

    def make(path: Path) -> None:
        # In a process of its own, so that the actor never holds torch's or the compiler's memory.
        with Helper() as helper:
            helper.call(f"{__name__}:_compile", build, arguments, settings, path)

    core = openvino.Core()
    cpu = [
        core.get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
    ]
    return cached("engines", fingerprint(key, settings, cpu, openvino.__version__), make)


def _compile(build: str, arguments: Sequence[object], settings: dict[str, Any], path: Path) -> None:
    from pipeline.detectors.quiet_openvino import openvino

    graph = pkgutil.resolve_name(build)(*arguments)
    compiled = openvino.Core().compile_model(graph, "CPU", settings)
    path.write_bytes(compiled.export_model().getbuffer())
