"""A set of usable images: what is known of each, and how to read them again."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import median
from typing import NamedTuple

import numpy as np

from pipeline.annotations.named import NamedLabels
from pipeline.core.digest import fingerprint
from pipeline.core.names import distinct_classes, printable
from pipeline.core.records import Sample
from pipeline.inputs.slices import read_samples
from pipeline.inputs.sources import Source
from pipeline.training.lessons import Lessons
from pipeline.training.sampling import is_loose
from pipeline.training.tiles import tiles_of

Group = tuple[Source, ...]


class Record(NamedTuple):
    """A usable image, without its pixels."""

    group: int
    image: str
    hash: str
    original: str  # the hash of the file that `export` re-encoded this one from, or its own
    labels_version: str
    label_id: str | None
    sizes: dict[str, list[float]]  # by class: each object's side, as a share of the image's
    side: int  # the longer one, in pixels
    model_labelled: bool
    video: str = ""  # its file's name, if this is a frame
    tiles: tuple["Record", ...] = ()
    part: int = 0  # which tile this is, from 1, or 0 for the whole picture


@dataclass(frozen=True)
class Dataset:
    groups: Sequence[Group]
    labels: NamedLabels | None
    records: Sequence[Record]  # in reading order
    lessons: Lessons | None = None  # a teacher's, in place of the labels
    tile: int = 0  # the side of the tiles among the records, if there are any

    def __len__(self) -> int:
        return len(self.records)

    @property
    def hashes(self) -> set[str]:
        return {record.hash for record in self.records}

    @property
    def originals(self) -> set[str]:
        return {record.original for record in self.records}

    @property
    def classes(self) -> tuple[str, ...]:
        return distinct_classes(sorted({name for r in self.records for name in r.sizes}))

    @property
    def objects(self) -> int:
        return sum(len(own) for record in self.records for own in record.sizes.values())

    @property
    def image_side(self) -> float:
        return median(record.side for record in self.records)

    @property
    def usual_object_size(self) -> float:
        """The median object's side, as a share of the image's."""
        return median(side for r in self.records for own in r.sizes.values() for side in own)

    @property
    def object_size(self) -> float:
        """The typical side of the class with the smallest objects, as a share of the image's."""
        pairs = ((name, median(own)) for r in self.records for name, own in r.sizes.items())
        return min(map(median, by_class(pairs).values()), default=1)

    @property
    def small_object_size(self) -> float:
        """Likewise, the side that three quarters of each class's objects reach."""
        pairs = (
            (name, side) for r in self.records for name, own in r.sizes.items() for side in own
        )
        return min((float(np.quantile(own, 0.25)) for own in by_class(pairs).values()), default=1)

    @property
    def version(self) -> str:
        """Depends on the images and their labels, and not on where they are kept."""
        return fingerprint(sorted((record.hash, record.labels_version) for record in self.records))

    def only(self, records: Iterable[Record]) -> "Dataset":
        return replace(self, records=list(records))

    def with_tiles(self, tile: int) -> "Dataset":
        """Each picture followed by its tiles, which `survey` must have been asked for."""
        parts = [
            part for whole in self.records for part in (whole._replace(tiles=()), *whole.tiles)
        ]
        return replace(self, records=parts, tile=tile)

    def without_tiles(self) -> "Dataset":
        return self.only(record for record in self.records if not record.part)

    def first_by_content(self, count: int) -> "Dataset":
        """A fixed, evenly mixed sample."""
        chosen = heapq.nsmallest(count, self.records, key=lambda record: record.hash)
        return self.only(sorted(chosen, key=lambda record: record.group))

    def share(self, rank: int, workers: int) -> "Dataset":
        """One worker's part. Parts are runs of records, so each reads few of the shards."""
        start, stop = (len(self) * edge // workers for edge in (rank, rank + 1))
        return self.only(self.records[start:stop])

    def samples(self) -> Iterator[Sample]:
        for group, records in groupby(self.records, key=lambda record: record.group):
            images = defaultdict(set)
            for record in records:
                images[record.image].add(record.part)
            sources = [
                s for s in self.groups[group] if not is_loose(s) or printable(s.name) in images
            ]
            for sample in read_samples(sources, self.labels, frames=images):
                if parts := images.get(sample.image):
                    sample = self.lessons.given_to(sample) if self.lessons else sample
                    yield from [sample] if 0 in parts else ()
                    yield from tiles_of(sample, self.tile, parts) if any(parts) else ()


def by_class(pairs: Iterable[tuple[str, float]]) -> dict[str, list[float]]:
    values = defaultdict(list)
    for name, value in pairs:
        values[name].append(value)
    return dict(values)
