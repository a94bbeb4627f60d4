"""A colour for each class, such that no two classes of one picture share one."""

import colorsys
from collections.abc import Iterable
from itertools import count

from PIL import ImageColor

# The first seven are close to Okabe and Ito's, which stay apart for colour-blind readers.
_COLOURS = (
    *("#ffa600", "#56b4e9", "#00c08b", "#f5f03c", "#f08fc8", "#e5401f", "#1f55e0"),
    *("#9b3fe8", "#7dff4a", "#3ffff0", "#ff1fb0", "#8a5a1e", "#c9b8ff", "#146b32"),
    *("#ffd2ad", "#8c0f3c", "#8f9410", "#0f7582", "#8d9196", "#232a70"),
)
_GOLDEN_TURN = 0.618


class Palette:
    """Classes take colours in the order given. Past twenty, they share between pictures."""

    def __init__(self, classes: Iterable[str]) -> None:
        self._numbers = {name: number for number, name in enumerate(dict.fromkeys(classes))}

    def colours(self, together: Iterable[str]) -> dict[str, str]:
        """The colours of one picture's classes. Each has its usual one, unless that is taken."""
        chosen: dict[str, int] = {}
        for name in sorted(set(together), key=self._numbers.__getitem__):
            usual, taken = self._numbers[name] % len(_COLOURS), set(chosen.values())
            chosen[name] = next(n for n in count() if n not in taken) if usual in taken else usual
        return {name: _colour(number) for name, number in chosen.items()}


def ink_on(colour: str) -> str:
    """Black or white, whichever can be read on this colour."""
    return "black" if ImageColor.getcolor(colour, "L") > 130 else "white"  # type: ignore[operator]


def _colour(number: int) -> str:
    if number < len(_COLOURS):
        return _COLOURS[number]
    shares = colorsys.hsv_to_rgb(number * _GOLDEN_TURN % 1, 0.4 + 0.2 * (number % 3), 0.9)
    return "#" + bytes(round(255 * share) for share in shares).hex()
