"""Older names for what is now in `engine` and `yolov1`."""

from pipeline.detectors.engine import OpenVinoRunner as Int8Runner
from pipeline.detectors.yolov1 import compiled_detector

__all__ = ["Int8Runner", "compiled_detector"]
