"""Linear layers in int8, with a range for each input channel.

A few of a vision transformer's channels are far wider than the rest, so one range for a whole
input would round the rest away. Each channel's step goes into the weights instead, as in
SmoothQuant (Xiao et al., 2022).
"""

from typing import Any

import numpy as np

from pipeline.core.boxes import Array
from pipeline.detectors.quiet_openvino import ops

#: A layer's ranges are [3, channels]: the least, greatest and mean value of its input.
PIXEL_RANGES = np.array([[0], [255], [115]])


def constant(values: Array | float) -> Any:
    """In three dimensions, like the tokens, or OpenVINO would not fuse what uses it."""
    return ops.constant(np.array(values, np.float32, ndmin=3, order="C"))


def float_linear(inputs: Any, weight: Array, bias: Array) -> Any:
    matrix = ops.constant(np.ascontiguousarray(weight, np.float32))
    return ops.add(ops.matmul(inputs, matrix, False, True), constant(bias))


def int8_linear(
    inputs: Any,
    weight: Array,
    bias: Array,
    ranges: Array,
    *,
    one_sided: bool = False,
    exact_inputs: bool = False,
) -> Any:
    """`one_sided` inputs have a floor. `exact_inputs` are whole numbers from 0 to 255 already."""
    low, high, mean = ranges.astype(np.float32)
    span = (high - low).clip(min=1e-3)
    if not exact_inputs:
        span = _widened(span, weight)
        low = low if one_sided else (low + high - span) / 2
    levels = ops.fake_quantize(inputs, *map(constant, (low, low + span, 0, 255)), 256)

    per_level = weight * (span / 255)
    integers, steps = _round_weights(per_level)
    # The bias takes up each channel's offset, and the mean error of the rounded weights.
    bias = bias + (weight * mean - integers * steps * ((mean - low) * 255 / span)).sum(1)
    matrix = ops.multiply(ops.convert(ops.constant(integers), "f32"), ops.constant(steps))
    return ops.add(ops.matmul(levels, matrix, False, True), constant(bias))


def balanced(queries: Any, keys: Any, query_ranges: Array, key_ranges: Array) -> tuple[Any, Any]:
    """Queries and keys that attend alike, and reach equally far in each channel.

    Moving every key by the same amount changes no softmax, and nor does trading a channel's scale.
    """
    query_reach, key_reach = _reaches(query_ranges, key_ranges)
    trade = np.sqrt(query_reach / key_reach)
    centred = ops.subtract(keys, constant(key_ranges[:2].astype(np.float32).mean(0)))
    return ops.multiply(queries, constant(1 / trade)), ops.multiply(centred, constant(trade))


def int8_attention(queries: Any, keys: Any, values: Any, ranges: tuple[Array, Array]) -> Any:
    """For `balanced` queries and keys, [1, heads, tokens, width]. Only their product is rounded."""
    reach = np.sqrt(np.multiply(*_reaches(*ranges)).max())
    limits = [ops.constant(np.float32(reach * level / 127)) for level in (-128, 127)] * 2
    rounded = (ops.fake_quantize(own, *limits, 256) for own in (queries, keys))
    scale = ops.constant(np.float32(queries.shape[3] ** -0.5))
    shares = ops.softmax(ops.multiply(ops.matmul(*rounded, False, True), scale), 3)
    return ops.matmul(shares, values, False, False)


def _reaches(query_ranges: Array, key_ranges: Array) -> tuple[Array, Array]:
    queries, (low, high) = query_ranges[:2].astype(np.float32), key_ranges[:2].astype(np.float32)
    return np.abs(queries).max(0).clip(min=1e-3), ((high - low) / 2).clip(min=1e-3)


def _widened(span: Array, weight: Array) -> Array:
    """Wider spans for the channels that count for little, whose weights would else round to 0."""
    strength = np.sqrt((weight**2).mean(0)).clip(min=1e-6)
    effect = span * strength
    return np.maximum(span, np.median(effect) ** 0.7 * effect.max() ** 0.3 / strength)


def _round_weights(weight: Array) -> tuple[Array, Array]:
    """Integers, and each row's step.

    Without VNNI, neighbouring products are summed in 16 bits. So no two neighbours add up to more
    than 128 once rounded, and 255 times that fits.
    """
    pairs = weight[:, 0:-1:2] + weight[:, 1::2]
    peaks = np.maximum(np.abs(weight).max(1), np.abs(pairs).max(1))[:, None]
    steps = (peaks.clip(min=1e-12) / 127).astype(np.float32)
    return np.ascontiguousarray((weight / steps).round(), np.int8), steps
