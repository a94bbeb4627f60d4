"""Cutting a large labelled picture into tiles like those that `detect --tile` makes."""

from collections.abc import Container, Iterator
from dataclasses import replace
from io import BytesIO
from itertools import compress

import numpy as np

from pipeline.core.records import Sample
from pipeline.core.tiles import tile_windows
from pipeline.training.examples import has_area

_OVERLAP = 0.25  # less than in `detect`, since more would only repeat the same objects


def tiles_of(sample: Sample, tile: int, wanted: Container[int] | None = None) -> Iterator[Sample]:
    """Each tile as a sample of its own, or those `wanted`, counting from 1.

    An object that an edge cuts keeps the part that shows, since `detect` joins such parts.
    """
    assert sample.truth is not None
    image, geometry = sample.picture.decode()
    truth, _ = sample.truth.fitted(geometry)
    windows = tile_windows(geometry.width, geometry.height, tile, _OVERLAP)
    for number, window in enumerate(windows if len(windows) > 1 else (), 1):
        if wanted is not None and number not in wanted:
            continue
        low, high = np.tile(window[:2], 2), np.tile(window[2:], 2)
        moved = replace(truth.with_boxes(truth.boxes.clip(low, high) - low), size=None)
        shown = tuple(compress(moved.objects, has_area(moved.boxes)))
        file = BytesIO()
        image.crop(window.tolist()).save(file, "JPEG", quality=95, subsampling=0)
        yield replace(sample, data=file.getvalue(), truth=replace(moved, objects=shown))
