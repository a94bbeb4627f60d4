"""The box around a brush stroke of Label Studio, whose mask is run-length encoded RGBA."""

from collections.abc import Iterator
from io import StringIO

_CHANNELS = 4


def brush_corners(rle: list[int], width: int, height: int) -> list[float] | None:
    """The box in 0-1, or None if nothing is painted."""
    left, top, right, bottom = width, height, 0, 0
    for start, stop in _painted_runs(rle, width * height * _CHANNELS):
        first, last = start // _CHANNELS, stop // _CHANNELS - 1  # pixels whose alpha is in the run
        if first <= last:
            (first_row, first_column), (last_row, last_column) = (
                divmod(pixel, width) for pixel in (first, last)
            )
            if first_row != last_row:
                first_column, last_column = 0, width - 1
            left, right = min(left, first_column), max(right, last_column + 1)
            top, bottom = min(top, first_row), last_row + 1
    return [left / width, top / height, right / width, bottom / height] if bottom else None


def _painted_runs(rle: list[int], expected: int) -> Iterator[tuple[int, int]]:
    """Where the values are not 0."""
    bits = StringIO("".join(f"{byte:08b}" for byte in bytes(rle)))

    def take(count: int) -> int:
        return int(bits.read(count), 2)

    total, value_bits = take(32), take(5) + 1
    length_bits = [take(4) + 1 for _ in range(4)]
    if total != expected:
        raise ValueError("a brush mask has another size than its picture")
    position = 0
    while position < total:
        repeats, length = take(1), take(length_bits[take(2)]) + 1
        for step in [length] if repeats else [1] * length:
            if take(value_bits):
                yield position, position + step
            position += step
