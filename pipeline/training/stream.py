"""Freshly augmented examples, for training that cannot use cached features. Needs no torch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat, takewhile
from typing import NamedTuple

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.records import Sample
from pipeline.core.threads import chunks, threaded_map
from pipeline.training.augment import View, mosaic, view_objects, view_pixels
from pipeline.training.dataset import Dataset
from pipeline.training.examples import labelled, picture, shuffled
from pipeline.yolov1.assignment import assign_cells
from pipeline.yolov1.spec import ModelSpec

Columns = tuple[Array, ...]  # pixels, and then the fields of `grid.Targets`
_READ_AHEAD = 512


class Draw(NamedTuple):
    """One batch before augmentation. It alone decides the result, wherever that is worked out."""

    samples: Sequence[Sample]
    seed: tuple[int, ...]
    mosaic: bool = False


@dataclass(frozen=True)
class Augmenter:
    spec: ModelSpec
    draw_view: Callable[[np.random.Generator], View]
    radius: float
    learn_difficult: bool

    def __call__(self, draw: Draw) -> Columns:
        return self.columns(draw.samples, np.random.default_rng(draw.seed), draw.mosaic)

    def columns(
        self, samples: Sequence[Sample], random: np.random.Generator, as_mosaic: bool = False
    ) -> Columns:
        """Rows of fixed shapes: uint8 pixels, and targets already laid out on the grid."""
        views, objects = [], []
        for sample in samples:
            labels = labelled(sample, self.spec, self.learn_difficult)
            view = self.draw_view(random)
            objects.append(view_objects(view, labels.objects))
            views.append(view_pixels(view, picture(sample, self.spec), self.spec.input_size))
        pixels = np.stack(views)
        if as_mosaic:
            pixels, objects = mosaic(pixels, objects, random)
        return pixels, *assign_cells(objects, self.spec.grid, self.radius)


#: Like `map`, and in the same order, but free to do the work ahead and elsewhere.
Mapper = Callable[[Augmenter, Iterable[Draw]], Iterator[Columns]]


def epoch_draws(
    images: Dataset, size: int, steps: int, seed: tuple[int, ...], as_mosaic: bool
) -> Iterator[Draw]:
    """One epoch's batches, in an order that depends only on `seed`."""
    random = np.random.default_rng(seed)
    order = random.permutation(len(images.groups))
    mixed = images.only(sorted(images.records, key=lambda record: order[record.group]))
    batches = chunks(shuffled(_read_ahead(mixed.samples()), random), size)
    for step, samples in enumerate(islice(batches, steps), 1):
        yield Draw(samples, (*seed, step), as_mosaic)


def _read_ahead(samples: Iterator[Sample]) -> Iterator[Sample]:
    """Read on another thread, so that training does not wait for storage."""
    runs = threaded_map(lambda size: list(islice(samples, size)), repeat(_READ_AHEAD), threads=1)
    return chain.from_iterable(takewhile(bool, runs))
