"""lookonce labels image collections with YOLOv1 or any other detector.

import pipeline

result = pipeline.detect("s3://bucket/shards", "labels")
boxes = pipeline.load_detector("voc").predict("photo.jpg")
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.core.errors import LookonceError, UsageError
    from pipeline.workflows.calibrate import calibrate
    from pipeline.workflows.compare import compare
    from pipeline.workflows.detect import detect
    from pipeline.workflows.draw import draw
    from pipeline.workflows.evaluate import evaluate
    from pipeline.workflows.export import export
    from pipeline.workflows.forget import forget
    from pipeline.workflows.load_detector import load_detector
    from pipeline.workflows.models import load_model
    from pipeline.workflows.nightly import nightly
    from pipeline.workflows.pack import pack
    from pipeline.workflows.show import show
    from pipeline.workflows.train import train

__version__ = "0.1.0"
__all__ = [
    "LookonceError",
    "UsageError",
    "calibrate",
    "compare",
    "detect",
    "draw",
    "evaluate",
    "export",
    "forget",
    "load_detector",
    "load_model",
    "nightly",
    "pack",
    "show",
    "train",
]

_ELSEWHERE = {
    "LookonceError": "core.errors",
    "UsageError": "core.errors",
    "load_model": "workflows.models",
}


def __getattr__(name: str) -> Any:
    """Load each function on first use, so that importing the package costs nothing."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"pipeline.{_ELSEWHERE.get(name, f'workflows.{name}')}"), name)
