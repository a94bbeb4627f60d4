"""`coco`: COCO's 80 classes, from the whole of the DETR whose trunk the bundled models share."""

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

from pipeline.core.digest import fingerprint
from pipeline.core.progress import SILENT, Progress
from pipeline.detectors import INT8_GRAPH_VERSION, Detector, Device, Portable, Precision
from pipeline.detectors.cpu import CpuDetector
from pipeline.detectors.engine import OpenVinoRunner, compiled_graph
from pipeline.detectors.precisions import choose_precision
from pipeline.detectors.processing import Stretched
from pipeline.yolov1 import trunk
from pipeline.yolov1.spec import ModelCard

NAME = "coco"
CARD = Path(__file__).with_suffix(".json")
PROCESSING = Stretched(448, nms_iou=0.7)
#: DETR learnt "no object" at this weight, which inflates the odds of every class tenfold. Undoing
#: that makes a score about the chance that its box is right.
NO_OBJECT_WEIGHT = 0.1
CLASSES = (
    "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat",
    "traffic light", "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat", "dog",
    "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe", "backpack", "umbrella",
    "handbag", "tie", "suitcase", "frisbee", "skis", "snowboard", "sports ball", "kite",
    "baseball bat", "baseball glove", "skateboard", "surfboard", "tennis racket", "bottle",
    "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple", "sandwich", "orange",
    "broccoli", "carrot", "hot dog", "pizza", "donut", "cake", "chair", "couch", "potted plant",
    "bed", "dining table", "toilet", "tv", "laptop", "mouse", "remote", "keyboard", "cell phone",
    "microwave", "oven", "toaster", "sink", "refrigerator", "book", "clock", "vase", "scissors",
    "teddy bear", "hair drier", "toothbrush",
)  # fmt: skip
#: The network has an output for each of COCO's ids, and these ten were never labelled.
CATEGORY_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})


def coco_card() -> ModelCard:
    return ModelCard(**json.loads(CARD.read_text()))


@dataclass(frozen=True)
class CocoModel:
    id = f"{NAME}-{fingerprint(trunk.SHA256, astuple(PROCESSING), NO_OBJECT_WEIGHT)[:12]}"
    classes = CLASSES
    input_size = PROCESSING.side
    thresholds_uri = None
    origin = None

    def trained_on(self) -> frozenset[str]:
        return frozenset()

    def choose_precision(self, device: Device, precision: Precision) -> Precision:
        return choose_precision(device, precision, int8_is_safe=coco_card().int8_is_safe)

    def pin(self, progress: Progress = SILENT) -> Sequence[str]:
        return [trunk.fetch_trunk(progress=progress).name]

    def portable(self) -> Portable:
        return Portable({}, name=NAME)

    def open(self, device: Device, precision: Precision, threads: int) -> Detector:
        if precision == "int8":
            return CpuDetector(PROCESSING, OpenVinoRunner(compiled_coco(), threads), threads)

        from pipeline.detectors.detr import load_detr
        from pipeline.detectors.graph import torch_detector

        return torch_detector(load_detr(), device, precision, threads)


def compiled_coco() -> Path:
    """The model in int8, compiled for this machine."""
    calibration = coco_card().calibration
    key = CocoModel.id, calibration, INT8_GRAPH_VERSION
    return compiled_graph(key, "pipeline.detectors.detr:int8_detr", calibration)
