"""ONNX Runtime with its telemetry off. Import it from here, and never directly."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read as the library loads

import onnxruntime

onnxruntime.disable_telemetry_events()

__all__ = ["onnxruntime"]
