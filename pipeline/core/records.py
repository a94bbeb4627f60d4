"""What is known about one image: its bytes, its true objects and the detector's answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from pipeline.core import boxes as box
from pipeline.core.boxes import Array
from pipeline.core.digest import content_hash, fingerprint
from pipeline.core.pictures import EncodedPicture, Geometry, Picture

#: Starts the error of an image that is not there at all, as against one that cannot be read.
MISSING = "missing: "


@dataclass(frozen=True, slots=True)
class Detections:
    """One image's boxes, best first."""

    boxes: Array  # [K, 4] float32, pixels of the upright image
    scores: Array  # [K] float32
    classes: Array  # [K] indices into the model's classes


class Prediction(NamedTuple):
    geometry: Geometry
    detections: Detections


class TrueObject(NamedTuple):
    class_name: str
    box: Sequence[float]
    difficult: bool = False
    crowd: bool = False
    certainty: float = 1  # below 1 only for a teacher's box


@dataclass(frozen=True, slots=True)
class Truth:
    """One image's labels. With no objects it means "checked, and nothing is there"."""

    objects: tuple[TrueObject, ...]
    size: tuple[float, float] | None = None  # as the label file states it
    normalised: bool = False  # boxes are in 0-1 rather than pixels
    model_labelled: bool = False

    @property
    def boxes(self) -> Array:
        return box.as_boxes([found.box for found in self.objects])

    @property
    def version(self) -> str:
        drawn = [(o.class_name, o.box, o.difficult, o.crowd) for o in self.objects]
        return fingerprint(drawn, self.size, self.normalised, self.model_labelled)

    def with_boxes(self, boxes: Array) -> "Truth":
        """The same objects at these pixel positions."""
        moved = (o._replace(box=b) for o, b in zip(self.objects, boxes.tolist(), strict=True))
        return replace(self, objects=tuple(moved), normalised=False)

    def fitted(self, geometry: Geometry) -> tuple["Truth", list[str]]:
        """These labels in pixels of the upright image, and a remark for each thing adjusted."""
        boxes, remarks = self.boxes, []
        upright, limit = geometry[:2], box.extent(*geometry[:2])
        if self.normalised:
            boxes = boxes * limit
        elif self.size is not None and not all(self.size):
            remarks.append("labels state a size of 0; the decoded size was used")
        elif self.size not in (None, upright):
            if geometry.orientation >= 5 and self.size == upright[::-1]:
                boxes = _turn_upright(boxes / limit[::-1], geometry.orientation) * limit
                remarks.append("labels were drawn before EXIF rotation, and were turned upright")
            else:
                remarks.append("labels state another size than the image has")
        clipped = boxes.clip(0, limit)
        # One pixel is only the difference between counting from 0 and from 1.
        if (np.abs(clipped - boxes) > 1).any():
            remarks.append("a true box passed the edge and was clipped")
        return self.with_boxes(clipped), remarks


def _turn_upright(boxes_norm: Array, orientation: int) -> Array:
    """Apply one of the four EXIF orientations that swap width and height."""
    turned = boxes_norm[:, [1, 0, 3, 2]]
    for axis in {5: (), 6: (0,), 7: (0, 1), 8: (1,)}[orientation]:
        turned = box.mirror(turned, axis)
    return turned


class Frame(NamedTuple):
    """Which frame of its video an image is."""

    number: int
    seconds: float  # since the first frame
    hash: str
    place: Any  # from which `inputs.video` decodes it


@dataclass(frozen=True, slots=True)
class Sample:
    """One input image, still encoded. A frame has no `data` until a file is made of it."""

    image: str
    source: str
    key: str
    data: bytes
    truth: Truth | None = None
    fault: str | None = None  # why the bytes were not even read, such as their size
    label_id: str | None = None  # which of the labels named by --labels a shard's member took
    frame: Frame | None = None

    @property
    def hash(self) -> str:
        """Its `content_hash` in tables."""
        return self.frame.hash if self.frame else content_hash(self.data)

    @property
    def is_missing(self) -> bool:
        return bool(self.fault and self.fault.startswith(MISSING))

    @property
    def picture(self) -> Picture:
        return EncodedPicture(self.data)
