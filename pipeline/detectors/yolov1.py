"""A YOLOv1 model file as a detector."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.core.progress import SILENT, Progress
from pipeline.detectors import INT8_GRAPH_VERSION, Detector, Device, Portable, Precision
from pipeline.detectors.cpu import CpuDetector
from pipeline.detectors.engine import OpenVinoRunner, compiled_graph
from pipeline.detectors.precisions import choose_precision
from pipeline.detectors.processing import processing_of
from pipeline.storage.registry import MODEL_FILE
from pipeline.yolov1.files import ModelFile
from pipeline.yolov1.trunk import fetch_trunk


@dataclass(frozen=True)
class YoloV1Model:
    file: ModelFile
    origin = None

    @property
    def id(self) -> str:
        return self.file.id

    @property
    def classes(self) -> tuple[str, ...]:
        return self.file.spec.classes

    @property
    def input_size(self) -> int:
        return self.file.spec.input_size

    @property
    def thresholds_uri(self) -> str | None:
        return self.file.thresholds_uri

    def trained_on(self) -> frozenset[str]:
        return self.file.trained_on()

    def choose_precision(self, device: Device, precision: Precision) -> Precision:
        card = self.file.card
        no_int8 = (
            f"{self.id} has no int8 calibration. Use --precision fp32, "
            "or import it again with --calibrate IMAGES."
        )
        return choose_precision(
            device,
            precision,
            int8_is_safe=card.int8_is_safe,
            no_int8=None if card.calibration else no_int8,
        )

    def pin(self, progress: Progress = SILENT) -> Sequence[str]:
        if self.file.needs_trunk:
            fetch_trunk(progress=progress)
        return self.file.pin()

    def portable(self) -> Portable:
        self.pin()
        return Portable({MODEL_FILE: self.file.in_cache().path})

    def open(self, device: Device, precision: Precision, threads: int) -> Detector:
        """Import only what this precision needs: int8 never loads torch once it is compiled."""
        file = self.file.in_cache()
        if precision == "int8":
            runner = OpenVinoRunner(compiled_detector(file), threads)
            return CpuDetector(processing_of(file.spec), runner, threads)

        from pipeline.detectors.graph import detector, torch_detector
        from pipeline.yolov1.weights import load_network

        return torch_detector(detector(load_network(file)), device, precision, threads)


def compiled_detector(file: ModelFile) -> Path:
    """The model in int8, compiled for this machine."""
    key = file.content, file.card.calibration, INT8_GRAPH_VERSION
    return compiled_graph(key, "pipeline.detectors.quantise:int8_detector", file)
