"""Freshly augmented examples, for training that cannot use cached features."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch

from pipeline.core.boxes import Array
from pipeline.core.records import Sample
from pipeline.model.grid import Targets, encode
from pipeline.model.spec import ModelSpec
from pipeline.training.augment import view_objects, view_pixels
from pipeline.training.examples import labelled, picture
from pipeline.training.loop import Batch
from pipeline.training.recipes import RECIPES


def augmented(
    samples: Iterable[Sample], spec: ModelSpec, recipe_name: str, random: np.random.Generator
) -> Iterator[dict[str, Array]]:
    """Rows of fixed shapes: uint8 pixels, and targets already laid out on the grid."""
    recipe = RECIPES[recipe_name]
    for sample in samples:
        labels, view = labelled(sample, spec), recipe.draw_view(random)
        targets = encode(
            [view_objects(view, labels.boxes, labels.classes)], spec.grid, recipe.radius
        )
        pixels = view_pixels(view, picture(sample, spec), spec.input_size)
        yield {"pixels": pixels} | {name: t[0].numpy() for name, t in targets._asdict().items()}


def as_batch(columns: Mapping[str, Array]) -> Batch:
    targets = Targets(*(torch.tensor(columns[name]) for name in Targets._fields))
    return Batch(torch.tensor(columns["pixels"]), targets)
