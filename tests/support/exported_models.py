"""The small exports that tests share, and the photos that their own `predict` was run on.

PYTEST_DONT_REWRITE
"""

import numpy as np
import pytest
import skimage.data
from PIL import Image, ImageEnhance

from pipeline.core.boxes import area, extent
from tests.conftest import require
from tests.support.exports import PEER, make_exports, recipe
from tests.support.scenes import COLOURS, encoded, stored_with

ODD_NAMES = ("no", "007", 'l\'été \\ "x"')
_TWO = COLOURS[:2]  # so that the output is [1, 6, places], and easy to take for finished rows
_ONNX, _OPENVINO = {"format": "onnx", "imgsz": 160}, {"format": "openvino", "imgsz": 160}
RUNNABLE = {
    "v8.onnx": recipe("yolov8", _TWO, **_ONNX),
    "v8-wide-batch.onnx": recipe("yolov8", _TWO, format="onnx", imgsz=[96, 160], batch=3),
    "v8-half.onnx": recipe("yolov8", _TWO, **_ONNX, quantize=16),
    "v8-int8.onnx": recipe("yolov8", _TWO, **_ONNX, quantize=8),
    "v8-nms.onnx": recipe("yolov8", _TWO, **_ONNX, nms=True, conf=0.01, dynamic=True, batch=2),
    "v8_int8_openvino_model": recipe("yolov8", _TWO, **_OPENVINO, quantize=8, dynamic=True),
    "11-dynamic.onnx": recipe("yolo11", COLOURS, **_ONNX, dynamic=True),
    "26-dynamic.onnx": recipe("yolo26", ODD_NAMES, **_ONNX, nms=False, dynamic=True),
    "26_openvino_model": recipe("yolo26", ODD_NAMES, **_OPENVINO, nms=False),
}
OTHER_KINDS = {
    f"{kind}.onnx": recipe(f"yolov8-{kind}", ["a"], weights="seeded", **_ONNX, simplify=False)
    for kind in ("seg", "pose", "obb", "cls", "rtdetr")
}


@pytest.fixture(scope="session")
def exports():
    require(PEER.is_dir(), "Ultralytics is not installed as a peer: run `make downloads`")
    cat, astronaut, coffee = (
        Image.fromarray(photo())
        for photo in (skimage.data.chelsea, skimage.data.astronaut, skimage.data.coffee)
    )
    photos = {
        "wide.jpg": encoded(_painted(cat), "JPEG"),
        "large.jpg": encoded(_painted(coffee.resize((1201, 803))), "JPEG"),
        "tall.png": encoded(_painted(astronaut.crop((120, 0, 371, 512)))),
        "small.png": encoded(_painted(astronaut.resize((90, 77)))),
        "turned.jpg": stored_with(6, _painted(coffee.crop((100, 0, 400, 400)))),
    }
    return make_exports(RUNNABLE | OTHER_KINDS, photos)


def _painted(photo):
    """With a rectangle of each colour, which the networks have learnt to find."""
    photo = ImageEnhance.Color(photo).enhance(0.3)
    places = [(0.05, 0.1, 0.3, 0.3), (0.6, 0.2, 0.85, 0.45), (0.3, 0.7, 0.55, 0.95)]
    for colour, place in zip(("#e00", "#0d0", "#00f"), places, strict=True):
        photo.paste(colour, (place * extent(*photo.size)).astype(int).tolist())
    return photo


def share_with_a_twin(ours, theirs, pixels, score):
    """Of all the rows (xyxy, score, class) on both sides, which are lists of one array a photo."""
    has_twin = []
    for own, other in zip(ours, theirs, strict=True):
        other = other[area(other[:, :4]) > 0]  # a box wholly in the padding is no detection
        twins = (np.abs(own[:, None] - other[None]) <= [pixels] * 4 + [score, 0]).all(2)
        has_twin += [*twins.any(0), *twins.any(1)]
    assert len(has_twin) > 20
    return np.mean(has_twin)
