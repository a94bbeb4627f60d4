"""From a labelled sample to what the network and the loss take."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from pipeline.core import boxes as box
from pipeline.core.boxes import Array
from pipeline.core.digest import content_hash
from pipeline.core.pictures import Geometry, decode, open_image
from pipeline.core.records import Sample, Truth
from pipeline.metrics.matching import Actual
from pipeline.yolov1.spec import ModelSpec


class Labelled(NamedTuple):
    """An image's labels, in the forms that scoring and training want."""

    hash: str
    geometry: Geometry
    truth: Truth  # in pixels
    boxes: Array  # the objects to learn, in 0-1
    classes: Array


def has_area(boxes: Array) -> Array:
    """A stray click gives equal corners, which in VOC's convention is one pixel."""
    return (boxes[:, 2:] - boxes[:, :2]).min(1) > 1


def labelled(sample: Sample, spec: ModelSpec, learn_difficult: bool = True) -> Labelled:
    assert sample.truth is not None
    _, geometry = open_image(sample.data)
    truth, _ = sample.truth.fitted(geometry)
    actual = Actual.of([truth], spec.classes)
    wanted = ~actual.crowd & (learn_difficult | ~actual.difficult)
    learnt = actual.take(wanted & (actual.label >= 0) & has_area(actual.boxes))
    boxes = learnt.boxes / box.extent(geometry.width, geometry.height)
    return Labelled(content_hash(sample.data), geometry, truth, boxes, learnt.label)


def picture(sample: Sample, spec: ModelSpec) -> Image.Image:
    """Decoded large enough for a view that zooms in."""
    return decode(sample.data, at_least=2 * spec.input_size)[0]


def shuffled(
    samples: Iterable[Sample], random: np.random.Generator, held: int = 1024
) -> Iterator[Sample]:
    """Shuffle a stream while it is still encoded, which takes a tenth of the memory."""
    buffer: list[Sample] = []
    for sample in samples:
        buffer.append(sample)
        if len(buffer) == held:
            yield buffer.pop(random.integers(held))
    yield from (buffer[index] for index in random.permutation(len(buffer)))
