"""From a labelled sample to what the network and the loss take."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from pipeline.core import boxes as box
from pipeline.core.boxes import Array
from pipeline.core.classes import ClassNames
from pipeline.core.digest import content_hash
from pipeline.core.pictures import Geometry, open_image
from pipeline.core.records import Sample, TrueObject, Truth
from pipeline.metrics.matching import Actual
from pipeline.yolov1.assignment import CROWD, DOUBTFUL
from pipeline.yolov1.spec import ModelSpec


class DoubtfulObject(TrueObject):
    """A teacher's box that is learnt neither as an object nor as background."""

    __slots__ = ()


class Labelled(NamedTuple):
    """An image's labels, in the forms that scoring and training want."""

    hash: str
    geometry: Geometry
    truth: Truth  # in pixels
    boxes: Array  # in 0-1
    classes: Array  # class numbers, or `CROWD`, or `DOUBTFUL`


def has_area(boxes: Array) -> Array:
    """A stray click gives equal corners, which in VOC's convention is one pixel."""
    return (boxes[:, 2:] - boxes[:, :2]).min(1) > 1


def labelled(sample: Sample, spec: ModelSpec, learn_difficult: bool = True) -> Labelled:
    assert sample.truth is not None
    _, geometry = open_image(sample.data)
    truth, _ = ClassNames.of(spec.classes).rename(sample.truth).fitted(geometry)
    actual = Actual.of([truth], spec.classes)
    doubtful = np.array([isinstance(found, DoubtfulObject) for found in truth.objects], bool)
    classes = np.select([actual.crowd, doubtful], [CROWD, DOUBTFUL], actual.label)
    used = (actual.label >= 0) & has_area(actual.boxes) & (learn_difficult | ~actual.difficult)
    boxes = actual.boxes[used] / box.extent(geometry.width, geometry.height)
    return Labelled(content_hash(sample.data), geometry, truth, boxes, classes[used])


def picture(sample: Sample, spec: ModelSpec) -> Image.Image:
    """Decoded large enough for a view that zooms in."""
    return sample.picture.decode(at_least=2 * spec.input_size)[0]


def shuffled(
    samples: Iterable[Sample], random: np.random.Generator, held: int = 2048
) -> Iterator[Sample]:
    """Shuffle a stream while it is still encoded, which takes a tenth of the memory."""
    buffer: list[Sample] = []
    for sample in samples:
        buffer.append(sample)
        if len(buffer) == held:
            yield buffer.pop(random.integers(held))
    yield from (buffer[index] for index in random.permutation(len(buffer)))
