"""Rounding a layer's weights to 8-bit integers, with a step for each output channel."""

import numpy as np

from pipeline.core.boxes import Array

#: In photos: between neighbouring pixels, and between the colours of one pixel.
_NEIGHBOUR_CORRELATION, _COLOUR_CORRELATION = 0.95, 0.9


def round_weights(weights: Array, input_low: float, input_high: float) -> tuple[Array, Array]:
    """Integers, and the steps that they count."""
    reads_pixels = weights.ndim == 4 and weights.shape[1] == 3
    # Without VNNI, products are summed in pairs in 16 bits. Inputs far from 0 would overflow that.
    limit = 63 if reads_pixels or -input_low > input_high / 3 else 127
    peaks = np.abs(weights).max(axis=tuple(range(1, weights.ndim)), keepdims=True)
    steps = peaks.clip(min=1e-12) / limit
    scaled = weights / steps
    integers = _round_so_errors_cancel(scaled, limit) if reads_pixels else scaled.round()
    return integers.astype(np.int8), steps


def _round_so_errors_cancel(filters: Array, limit: int) -> Array:
    """Round one weight at a time, and let those that see nearly the same value make up for it.

    An edge filter's weights cancel on flat colour. Rounded each alone they no longer do, which
    doubles the whole network's error. This is GPTQ's update (Frantar et al., 2022), with an
    assumed correlation in place of a measured one.
    """
    colour, y, x = np.indices(filters.shape[1:]).reshape(3, -1, 1)
    correlation = _NEIGHBOUR_CORRELATION ** np.hypot(y - y.T, x - x.T)
    correlation *= np.where(colour == colour.T, 1, _COLOUR_CORRELATION)
    spread = np.linalg.cholesky(np.linalg.inv(correlation), upper=True)
    values = filters.reshape(len(filters), -1).astype(np.float64)
    for n, shares in enumerate(spread):
        error = values[:, n] - values[:, n].round().clip(-limit, limit)
        values -= np.outer(error, shares / shares[n])
    return values.round().reshape(filters.shape)
