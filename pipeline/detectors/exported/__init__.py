"""Detectors that Ultralytics exported: ONNX files and OpenVINO folders."""

from pipeline.detectors.exported.model import open_export, recognises, refuse_unexported

__all__ = ["open_export", "recognises", "refuse_unexported"]
