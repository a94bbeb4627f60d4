"""Freshly augmented examples, for training that cannot use cached features. Needs no torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.records import Sample
from pipeline.training.augment import View, view_objects, view_pixels
from pipeline.training.examples import labelled, picture
from pipeline.yolov1.assignment import assign_cells
from pipeline.yolov1.spec import ModelSpec


@dataclass(frozen=True)
class Augmenter:
    spec: ModelSpec
    draw_view: Callable[[np.random.Generator], View]
    radius: float
    learn_difficult: bool

    def columns(self, samples: Sequence[Sample], random: np.random.Generator) -> dict[str, Array]:
        """Rows of fixed shapes: uint8 pixels, and targets already laid out on the grid."""
        pixels, objects = [], []
        for sample in samples:
            labels = labelled(sample, self.spec, self.learn_difficult)
            view = self.draw_view(random)
            objects.append(view_objects(view, labels.boxes, labels.classes))
            pixels.append(view_pixels(view, picture(sample, self.spec), self.spec.input_size))
        boxes, classes, share = assign_cells(objects, self.spec.grid, self.radius)
        return {"pixels": np.stack(pixels), "boxes": boxes, "classes": classes, "share": share}
