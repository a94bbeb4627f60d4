"""Choosing the images that a teacher labels: a seeded sample, spread over the whole input."""

import heapq
import random
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from pipeline.annotations.named import NamedLabels
from pipeline.core.digest import fingerprint
from pipeline.core.kinds import Kind
from pipeline.core.names import printable
from pipeline.core.records import Sample
from pipeline.inputs.slices import read_samples
from pipeline.inputs.sources import Source

DEFAULT_SAMPLE = 1000
_LEAST_FILES, _MOST_BYTES = 32, 4 << 30  # each file is read whole, so of large ones few are taken


class Candidate(NamedTuple):
    image: str
    source: str
    draw: str  # the lowest are taken
    classes: frozenset[str] | None  # those that people labelled in it, if they did


def is_loose(source: Source) -> bool:
    return source.kind in (Kind.IMAGE, Kind.UNNAMED)


def has_labels(sample: Sample) -> bool:
    return sample.truth is not None and not sample.truth.model_labelled


def sources_to_sample(sources: Sequence[Source], most: int, seed: int) -> list[Source]:
    """Enough of the input to draw `most` images from, decided from its listing alone."""
    chosen = _evenly_spaced([s for s in sources if not is_loose(s)], most, seed)
    for labelled in (True, False):
        loose = (s for s in sources if is_loose(s) and (s.label is not None) == labelled)
        chosen += heapq.nsmallest(most, loose, key=lambda s: _draw(printable(s.name), seed))
    return sorted(chosen, key=lambda source: source.name)


def candidates_in(
    group: Sequence[Source], labels: NamedLabels | None, most: int, seed: int
) -> list[Candidate]:
    def candidate(sample: Sample) -> Candidate:
        names = frozenset(o.class_name for o in sample.truth.objects) if sample.truth else None
        draw = _draw(sample.image, seed)
        return Candidate(sample.image, sample.source, draw, names if has_labels(sample) else None)

    return draw_sample(map(candidate, read_samples(group, labels, frames=())), most)


def draw_sample(candidates: Iterable[Candidate], most: int) -> list[Candidate]:
    """Up to `most` images without labels, and as many again of those that people labelled."""
    ranked = sorted(candidates, key=lambda candidate: candidate.draw)
    labelled = [candidate for candidate in ranked if candidate.classes is not None]
    return labelled[:most] + [candidate for candidate in ranked if candidate.classes is None][:most]


def _draw(image: str, seed: int) -> str:
    return fingerprint(seed, image)


def _evenly_spaced(files: Sequence[Source], most: int, seed: int) -> list[Source]:
    """Names often run by date or by camera, so one is taken from each stretch of them."""
    files = sorted(files, key=lambda source: source.name)
    fitting = _MOST_BYTES * len(files) // max(1, sum(source.entry.size for source in files))
    count = min(len(files), most, max(_LEAST_FILES, fitting))
    edges = [len(files) * n // count for n in range(count + 1)] if count else []
    pick = random.Random(seed).randrange
    return [files[pick(start, stop)] for start, stop in pairwise(edges)]
