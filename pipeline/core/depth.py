"""Bringing 16-bit and floating-point pictures down to 8 bits."""

import re
import sys
from io import BytesIO
from typing import Any

import numpy as np
from PIL import Image

from pipeline.core.boxes import Array

_OUTLIERS = 0.001  # the share of values at each end, such as dead pixels, that may be clipped
_SAMPLE_SIDE = 512
# Pillow's names for colour of 16 bits: big-endian, little-endian or native.
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")


def to_eight_bits(values: Array) -> Array:
    """Scale [height, width, …] values to uint8 by the range that they use.

    Sensors of 10 to 14 bits and thermal cameras fill only a sliver of what their files can hold.
    """
    low, high = _range_in_use(values)
    scaled = np.nan_to_num((values.astype(np.float32) - low) * (255 / (high - low)))
    return scaled.round().clip(0, 255).astype(np.uint8)


def _range_in_use(values: Array) -> tuple[float, float]:
    rows, columns = (max(1, side // _SAMPLE_SIDE) for side in values.shape[:2])
    sample = values[::rows, ::columns]
    ordered = np.sort(sample[np.isfinite(sample)])
    if not ordered.size:
        return 0, 1
    trimmed = int(ordered.size * _OUTLIERS)
    low, high = float(ordered[trimmed]), float(ordered[-1 - trimmed])
    if low == high:
        low, high = float(ordered[0]), float(ordered[-1])
    full = 65535 if values.dtype.kind != "f" else 1 if high <= 1 else 255
    fills_its_type = low >= 0 and high <= full and high - low >= full / 2
    return (0, full) if fills_its_type or low == high else (low, high)


def load_whole_depth(image: Image.Image, data: bytes) -> None:
    """Decode `image`, which was opened from `data`, with 16-bit colour scaled as 16-bit grey is.

    Pillow keeps only the high byte of such colour. Told the other byte order, it gives the low one.
    """
    image.load()
    if image.format not in ("PNG", "TIFF") or image.mode not in ("RGB", "RGBA"):
        return
    again = Image.open(BytesIO(data), formats=[image.format])
    swapped = [tile._replace(args=_in_other_byte_order(tile.args)) for tile in again.tile]
    if swapped != again.tile:
        again.tile = swapped
        pixels = np.array(image)
        deep = pixels[..., :3].astype(np.uint16) << 8 | np.asarray(again)[..., :3]
        pixels[..., :3] = to_eight_bits(deep)
        image.frombytes(pixels.tobytes())


def _in_other_byte_order(arguments: Any) -> Any:
    """A decoder's arguments, which are its raw mode or start with it."""
    if isinstance(arguments, tuple) and arguments:
        return (_in_other_byte_order(arguments[0]), *arguments[1:])
    if isinstance(arguments, str) and (mode := _DEEP_COLOUR.fullmatch(arguments)):
        is_big = mode[2] == "B" or (mode[2] == "N" and sys.byteorder == "big")
        return mode[1] + ("L" if is_big else "B")
    return arguments
