"""OpenVINO with its analytics off. Import it from here, and never directly."""

import sys

# Importing OpenVINO sends an event, unless its telemetry package cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402
import openvino.opset13 as ops  # noqa: E402

__all__ = ["openvino", "ops"]
