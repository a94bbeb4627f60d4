"""Where the tiles of a large picture lie."""

import math

import numpy as np

from pipeline.core.boxes import Array

OVERLAP = 0.25  # of a tile's side, at the least


def tile_windows(width: int, height: int, tile: int) -> Array:
    """Evenly spaced tiles that cover the picture and stay inside it, as integer boxes [T, 4]."""

    def spans(length: int) -> list[tuple[int, int]]:
        spare = max(length - tile, 0)
        starts = np.linspace(0, spare, 1 + math.ceil(spare / (tile * (1 - OVERLAP))))
        return [(round(start), min(round(start) + tile, length)) for start in starts]

    return np.array([(x0, y0, x1, y1) for y0, y1 in spans(height) for x0, x1 in spans(width)])
