"""Whether tonight's images look like those of recent nights.

A shift must be both beyond chance and large enough to matter. With a million images, everything
is beyond chance; with fifty, almost nothing is.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

ERRORS = "share of unreadable images"
EMPTY = "share of images with no boxes"
BEST_SCORE = "mean best score"
BOXES = "boxes per image of "

ENOUGH_IMAGES = 20
FEW_ERRORS = 3  # this many unreadable images never count as a share
_STANDARD_ERRORS = 4  # some twenty figures are tested every night
_LEAST_CHANGE = {ERRORS: 0.01, EMPTY: 0.05, BEST_SCORE: 0.03}
_LEAST_BOX_CHANGE, _LEAST_BOX_RATIO = 0.02, 1.5


class Moments(NamedTuple):
    """Of one figure, over images."""

    images: int
    total: float
    squares: float

    @property
    def mean(self) -> float:
        return self.total / self.images

    @property
    def variance(self) -> float:
        return max(self.squares / self.images - self.mean**2, 0)


Night = Mapping[str, Moments]


def shifts(tonight: Night, recent: Sequence[Night], same_model: Sequence[Night]) -> Iterator[str]:
    """A sentence for each figure that has moved. Only errors are comparable across models."""
    for name in dict.fromkeys([*tonight, *(name for night in same_model for name in night)]):
        nights = recent if name == ERRORS else same_model
        now, before = _figure(tonight, name), _added([_figure(night, name) for night in nights])
        if min(now.images, before.images) < ENOUGH_IMAGES:
            continue
        if _matters(name, now.mean, before.mean) and _beyond_chance(name, now, before):
            shown = ".1%" if name in (ERRORS, EMPTY) else ".2f"
            yield f"The {name} went from {before.mean:{shown}} to {now.mean:{shown}}."


def _figure(night: Night, name: str) -> Moments:
    return night.get(name, Moments(night[EMPTY].images, 0, 0))


def _added(parts: Sequence[Moments]) -> Moments:
    return Moments(*map(sum, zip(Moments(0, 0, 0), *parts, strict=True)))


def _matters(name: str, now: float, before: float) -> bool:
    if name in _LEAST_CHANGE:
        return (now - before if name == ERRORS else abs(now - before)) > _LEAST_CHANGE[name]
    return abs(now - before) > _LEAST_BOX_CHANGE and max(now, before) > _LEAST_BOX_RATIO * min(
        now, before
    )


def _beyond_chance(name: str, now: Moments, before: Moments) -> bool:
    # The larger estimate, so that neither one flock of sheep nor a night without any raises a flag.
    separate = now.variance / now.images + before.variance / before.images
    pooled = _added([now, before]).variance * (1 / now.images + 1 / before.images)
    if name == ERRORS:  # these never come in flocks within an image, but a few are always forgiven
        separate = 0 if now.total > FEW_ERRORS else math.inf
    return abs(now.mean - before.mean) > _STANDARD_ERRORS * math.sqrt(max(separate, pooled))
