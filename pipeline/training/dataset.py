"""Which images train and which validate, decided from one pass over the input."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, groupby
from statistics import median
from typing import NamedTuple

import numpy as np

from pipeline.annotations.account import LabelAccount
from pipeline.annotations.named import NamedLabels
from pipeline.annotations.pairing import LabelOwners
from pipeline.core import boxes as box
from pipeline.core.digest import content_hash, fingerprint
from pipeline.core.errors import ImageError, UsageError
from pipeline.core.names import counted, distinct_classes, printable
from pipeline.core.pictures import open_image
from pipeline.core.provenance import original_hash
from pipeline.core.records import Sample
from pipeline.inputs.slices import read_samples
from pipeline.inputs.sources import Source
from pipeline.storage import name_of
from pipeline.training.examples import has_area
from pipeline.training.lessons import Lessons
from pipeline.training.sampling import is_loose
from pipeline.training.tiles import tiles_of
from pipeline.yolov1.assignment import LIKELY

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
        return min(map(median, _by_class(pairs).values()), default=1)

    @property
    def small_object_size(self) -> float:
        """Likewise, the side that three quarters of each class's objects reach."""
        pairs = (
            (name, side) for r in self.records for name, own in r.sizes.items() for side in own
        )
        return min((float(np.quantile(own, 0.25)) for own in _by_class(pairs).values()), default=1)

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


def survey(
    numbered: tuple[int, Group],
    labels: NamedLabels | None,
    accept_model_labels: bool,
    lessons: Lessons | None = None,
    tile: int = 0,
) -> tuple[list[Record], Counter[str], LabelAccount]:
    """The usable images of one group, a count of what was left out, and its label files' fate."""
    number, group = numbered
    records: list[Record] = []
    remarks: Counter[str] = Counter()
    account = LabelAccount()
    for sample in read_samples(group, labels, account, lessons.objects if lessons else ()):
        if lessons:
            if sample.image not in lessons.objects:
                continue
            sample = lessons.given_to(sample)
        if sample.truth is None:
            remarks["an image without labels was left out"] += 1
            continue
        if sample.truth.model_labelled and not accept_model_labels:
            raise UsageError(
                f"The labels of {sample.image} are an unreviewed lookonce export. "
                "Have them corrected, or train on them as they are with --accept-model-labels."
            )
        try:
            _, geometry = sample.picture.decode(at_least=1)
        except ImageError:
            remarks["an unreadable image was left out"] += 1
            continue
        truth, adjustments = sample.truth.fitted(geometry)
        remarks.update(adjustments)
        remarks["a box without area was left out"] += int((~has_area(truth.boxes)).sum())
        whole = _record(number, sample, original_hash(sample.data), taught=lessons is not None)
        tiles = (
            _record(number, piece, whole.original, whole.model_labelled)._replace(part=part)
            for part, piece in enumerate(tiles_of(sample, tile) if tile else (), 1)
        )
        records.append(whole._replace(tiles=tuple(tiles)))
    return records, +remarks, account


def _record(group: int, sample: Sample, original: str, taught: bool) -> Record:
    assert sample.truth is not None
    _, geometry = open_image(sample.data)
    truth, _ = sample.truth.fitted(geometry)
    sides = (box.area(truth.boxes) / (geometry.width * geometry.height)) ** 0.5
    learnt = [
        (found.class_name, float(side))
        for found, side in compress(zip(truth.objects, sides, strict=True), has_area(truth.boxes))
        if not found.crowd and found.certainty >= LIKELY
    ]
    return Record(
        group=group,
        image=sample.image,
        hash=content_hash(sample.data),
        original=original,
        labels_version=truth.version,
        label_id=sample.label_id,
        sizes=_by_class(learnt),
        side=max(geometry.width, geometry.height),
        model_labelled=truth.model_labelled or taught,
        video=name_of(sample.source) if sample.frame else "",
    )


def _by_class(pairs: Iterable[tuple[str, float]]) -> dict[str, list[float]]:
    values = defaultdict(list)
    for name, value in pairs:
        values[name].append(value)
    return dict(values)


def divide(datasets: Sequence[Dataset], everything_else: bool) -> tuple[Dataset, Dataset]:
    """Training and validation images. With `everything_else`, the first set holds the second."""
    training, validation = hold_out(datasets[0]) if len(datasets) == 1 else datasets
    if everything_else:
        held = {record.image for record in validation.records}
        training = training.only(record for record in training.records if record.image not in held)
    if not training:
        raise UsageError("--val-split leaves no images to train on. Pick a smaller split.")
    if not training.objects:
        raise UsageError(
            "No training image has a usable box: the only ones are in the images held out for "
            "validation. Add more images that show the objects."
        )
    refuse_overlap(training, validation)
    return training, validation


def hold_out(dataset: Dataset) -> tuple[Dataset, Dataset]:
    """Split off a tenth by content, so copies stay together and a growing set keeps its split.

    Neighbouring frames are nearly copies, so a video stays whole. A lone one gives up its end.
    """

    def family(record: Record) -> str:
        return fingerprint(record.video) if record.video else record.original

    records, families = dataset.records, set(map(family, dataset.records))
    if len(families) == 1 and len(records) > 1 and records[0].video:
        edge = len(records) - max(1, len(records) // 10)
        return dataset.only(records[:edge]), dataset.only(records[edge:])
    if len(families) < 2:
        raise UsageError("One image cannot both train and validate. Give more images.")
    held = {name for name in families if int(name, 16) % 10 == 0}
    if not held or held == families:
        held = {min(families)}
    train = dataset.only(record for record in records if family(record) not in held)
    return train, dataset.only(record for record in records if family(record) in held)


def refuse_shared_labels(datasets: Iterable[Dataset]) -> None:
    owners = LabelOwners()
    for dataset in datasets:
        for record in dataset.records:
            owners.claim(record.label_id, record.image, record.hash)


def refuse_overlap(train: Dataset, validation: Dataset) -> None:
    trained = {record.original: record.image for record in train.records}
    if shared := [record for record in validation.records if record.original in trained]:
        raise UsageError(
            f"Training and validation share {counted(len(shared), 'image')}, such as "
            f"{trained[shared[0].original]} and {shared[0].image}. Remove them from one of the two."
        )
