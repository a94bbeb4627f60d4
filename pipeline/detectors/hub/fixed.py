"""A model with classes of its own, which transformers' `AutoModelForObjectDetection` loads."""

from dataclasses import dataclass

from pipeline.core.names import class_key, distinct_classes
from pipeline.detectors import Detector, Device, Precision
from pipeline.detectors.hub.model import SnapshotModel
from pipeline.detectors.precisions import choose_precision
from pipeline.yolov1.files import safe_name

_UNUSED = "N/A"  # fills the gaps in COCO's numbering
_USUAL_LONGEST_EDGE = 1333


@dataclass(frozen=True)
class FixedClassModel(SnapshotModel):
    @property
    def id(self) -> str:
        return f"{safe_name(self.snapshot.model_type)}-{self.snapshot.content[:12]}"

    @property
    def classes(self) -> tuple[str, ...]:
        return distinct_classes(self._names.values())

    @property
    def class_of_output(self) -> dict[int, int]:
        """Each of the network's numbers as an index into `classes`. Unused ones are left out."""
        index = {class_key(name): n for n, name in enumerate(self.classes)}
        return {number: index[class_key(name)] for number, name in self._names.items()}

    @property
    def input_size(self) -> int:
        size = self.snapshot.image_settings.get("size")
        sides = size.values() if isinstance(size, dict) else size if isinstance(size, list) else ()
        return max(filter(None, sides), default=_USUAL_LONGEST_EDGE)

    def choose_precision(self, device: Device, precision: Precision) -> Precision:
        no_int8 = f"{self.snapshot} has no int8 calibration. Use --precision bf16 or fp32."
        return choose_precision(device, precision, int8_is_safe=False, no_int8=no_int8)

    def open(self, device: Device, precision: Precision, threads: int) -> Detector:
        from pipeline.detectors.hub.fixed_detector import open_detector

        return open_detector(self, device, precision, threads)

    @property
    def _names(self) -> dict[int, str]:
        config = self.snapshot.config
        unnamed = {n: f"LABEL_{n}" for n in range(config.get("num_labels", 2))}
        names = {int(n): str(name) for n, name in (config.get("id2label") or unnamed).items()}
        return {number: name for number, name in sorted(names.items()) if name != _UNUSED}
