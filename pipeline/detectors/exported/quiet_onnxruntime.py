"""ONNX Runtime with its telemetry off. Import it from here, and never directly."""

import os
from collections.abc import Callable
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read as the library loads

import onnxruntime

onnxruntime.disable_telemetry_events()

__all__ = ["float16_converter", "onnxruntime"]


def float16_converter() -> Callable[..., Any]:
    """Imported on demand, since it loads `onnx`."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    return convert_float_to_float16
