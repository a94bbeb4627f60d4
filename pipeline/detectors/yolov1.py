"""A YOLOv1 model file as a detector."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.core.errors import UsageError
from pipeline.detectors import Detector, Device, Precision
from pipeline.yolov1.files import ModelFile


@dataclass(frozen=True)
class YoloV1Model:
    file: ModelFile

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
        if precision == "auto":
            return "fp16" if device == "cuda" else "int8" if card.int8_is_safe else "fp32"
        if precision == "int8" and device == "cuda":
            raise UsageError("int8 runs on CPUs only. Add --device cpu, or use --precision fp16.")
        if precision == "fp16" and device == "cpu":
            raise UsageError("fp16 runs on GPUs only. On CPUs use --precision int8, bf16 or fp32.")
        if precision == "int8" and not card.calibration:
            raise UsageError(
                f"{self.id} has no int8 calibration. Use --precision fp32, "
                "or import it again with --calibrate IMAGES."
            )
        return precision

    def pin(self) -> Sequence[str]:
        return self.file.pin()

    def open(self, device: Device, precision: Precision, threads: int) -> Detector:
        """Import only what this precision needs: int8 never loads torch once it is compiled."""
        from pipeline.detectors.cpu import CpuDetector

        file = self.file.in_cache()
        if precision == "int8":
            from pipeline.detectors.int8 import Int8Runner, compiled_detector

            return CpuDetector(file.spec, Int8Runner(compiled_detector(file), threads), threads)

        from pipeline.detectors.graph import TorchRunner, detector
        from pipeline.yolov1.weights import load_network

        graph = detector(load_network(file))
        if device == "cpu":
            return CpuDetector(file.spec, TorchRunner(graph, precision), threads)

        from pipeline.detectors.cuda import CudaDetector

        return CudaDetector(file.spec, graph, precision, threads)
