"""From a labelled sample to what the network and the loss take."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from PIL import Image

from pipeline.core import boxes as box
from pipeline.core.boxes import Array
from pipeline.core.classes import ClassNames
from pipeline.core.digest import content_hash
from pipeline.core.pictures import Geometry, open_image
from pipeline.core.records import Sample, Truth
from pipeline.metrics.matching import Actual
from pipeline.yolov1.assignment import CROWD, Objects
from pipeline.yolov1.spec import ModelSpec


class Labelled(NamedTuple):
    """An image's labels, in the forms that scoring and training want."""

    hash: str
    geometry: Geometry
    truth: Truth  # in pixels
    objects: Objects


def has_area(boxes: Array) -> Array:
    """A stray click gives equal corners, which in VOC's convention is one pixel."""
    return (boxes[:, 2:] - boxes[:, :2]).min(1) > 1


def labelled(sample: Sample, spec: ModelSpec, learn_difficult: bool = True) -> Labelled:
    assert sample.truth is not None
    _, geometry = open_image(sample.data)
    truth, _ = ClassNames.of(spec.classes).rename(sample.truth).fitted(geometry)
    actual = Actual.of([truth], spec.classes)
    objects = Objects(
        actual.boxes / box.extent(geometry.width, geometry.height),
        np.where(actual.crowd, CROWD, actual.label),
        np.array([found.certainty for found in truth.objects], float),
    )
    used = (actual.label >= 0) & has_area(actual.boxes) & (learn_difficult | ~actual.difficult)
    return Labelled(content_hash(sample.data), geometry, truth, objects.only(used))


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


def balanced_order(classes: Sequence[Array], random: np.random.Generator) -> Array:
    """An epoch's worth of images, given each one's class numbers. Rare classes come more often.

    This is repeat factor sampling (Gupta et al., 2019): a class a quarter as common comes twice as
    often as it would, and the other images make room.
    """
    shown = [set(own[own >= 0].tolist()) for own in classes]
    images = Counter(chain.from_iterable(shown))
    most = max(images.values(), default=1)
    factors = np.sqrt([most / min((images[n] for n in own), default=most) for own in shown])
    spaced = (np.arange(len(shown)) + random.random()) * factors.mean()
    return random.permutation(np.searchsorted(factors.cumsum()[:-1], spaced))
