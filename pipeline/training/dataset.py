"""Which images train and which validate, decided from one pass over the input."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import median
from typing import NamedTuple

from pipeline.annotations.named import NamedLabels
from pipeline.annotations.pairing import LabelOwners
from pipeline.core import boxes as box
from pipeline.core.digest import content_hash, fingerprint
from pipeline.core.errors import ImageError, UsageError
from pipeline.core.names import counted, distinct_classes
from pipeline.core.pictures import decode
from pipeline.core.records import Sample
from pipeline.inputs.slices import read_samples
from pipeline.inputs.sources import Source
from pipeline.training.examples import has_area

Group = tuple[Source, ...]


class Record(NamedTuple):
    """A usable image, without its pixels."""

    group: int
    image: str
    hash: str
    labels_version: str
    label_id: str | None
    sizes: dict[str, float]  # by class: the median side of its objects, as a share of the image's


@dataclass(frozen=True)
class Dataset:
    groups: Sequence[Group]
    labels: NamedLabels | None
    records: Sequence[Record]  # in reading order

    def __len__(self) -> int:
        return len(self.records)

    @property
    def hashes(self) -> set[str]:
        return {record.hash for record in self.records}

    @property
    def classes(self) -> tuple[str, ...]:
        return distinct_classes(sorted({name for r in self.records for name in r.sizes}))

    @property
    def object_size(self) -> float:
        """The typical side of the class with the smallest objects, as a share of the image's."""
        by_class = _medians(pair for record in self.records for pair in record.sizes.items())
        return min(by_class.values(), default=1)

    @property
    def version(self) -> str:
        """Depends on the images and their labels, and not on where they are kept."""
        return fingerprint(sorted((record.hash, record.labels_version) for record in self.records))

    def only(self, records: Iterable[Record]) -> "Dataset":
        return Dataset(self.groups, self.labels, list(records))

    def share(self, rank: int, workers: int) -> "Dataset":
        """One worker's part. Parts are runs of records, so each reads few of the shards."""
        start, stop = (len(self) * edge // workers for edge in (rank, rank + 1))
        return self.only(self.records[start:stop])

    def by_group(self) -> Iterator[tuple[Group, frozenset[str]]]:
        for group, records in groupby(self.records, key=lambda record: record.group):
            yield self.groups[group], frozenset(record.image for record in records)

    def samples(self) -> Iterator[Sample]:
        for group, images in self.by_group():
            yield from read_chosen(group, images, self.labels)


def read_chosen(
    group: Group, images: frozenset[str], labels: NamedLabels | None
) -> Iterator[Sample]:
    return (sample for sample in read_samples(group, labels) if sample.image in images)


def survey(
    numbered: tuple[int, Group], labels: NamedLabels | None, accept_model_labels: bool
) -> tuple[list[Record], Counter[str]]:
    """The usable images of one group, and a count of what was left out."""
    number, group = numbered
    records: list[Record] = []
    remarks: Counter[str] = Counter()
    for sample in read_samples(group, labels):
        if sample.truth is None:
            remarks["an image without labels was left out"] += 1
            continue
        if sample.truth.model_labelled and not accept_model_labels:
            raise UsageError(
                f"The labels of {sample.image} are an unreviewed lookonce export. "
                "Have them corrected, or train on them as they are with --accept-model-labels."
            )
        try:
            _, geometry = decode(sample.data, at_least=1)
        except ImageError:
            remarks["an unreadable image was left out"] += 1
            continue
        truth, adjustments = sample.truth.fitted(geometry)
        remarks.update(adjustments)
        remarks["a box without area was left out"] += int((~has_area(truth.boxes)).sum())
        sides = (box.area(truth.boxes) / (geometry.width * geometry.height)) ** 0.5
        objects = zip(truth.objects, sides.tolist(), strict=True)
        sizes = _medians((found.class_name, side) for found, side in objects if not found.crowd)
        content = content_hash(sample.data)
        records.append(Record(number, sample.image, content, truth.version, sample.label_id, sizes))
    return records, +remarks


def _medians(pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    values = defaultdict(list)
    for name, value in pairs:
        values[name].append(value)
    return {name: median(own) for name, own in values.items()}


def hold_out(dataset: Dataset) -> tuple[Dataset, Dataset]:
    """Split off a tenth by content, so copies stay together and a growing set keeps its split."""
    held = {h for h in dataset.hashes if int(h, 16) % 10 == 0} or {min(dataset.hashes)}
    if held == dataset.hashes:
        held = {min(held)}
    train = dataset.only(record for record in dataset.records if record.hash not in held)
    if not train:
        raise UsageError("One image cannot both train and validate. Label more images.")
    return train, dataset.only(record for record in dataset.records if record.hash in held)


def refuse_shared_labels(datasets: Iterable[Dataset]) -> None:
    owners = LabelOwners()
    for dataset in datasets:
        for record in dataset.records:
            owners.claim(record.label_id, record.image, record.hash)


def refuse_overlap(train: Dataset, validation: Dataset) -> None:
    trained = {record.hash: record.image for record in train.records}
    if shared := [record for record in validation.records if record.hash in trained]:
        raise UsageError(
            f"Training and validation share {counted(len(shared), 'image')}, such as "
            f"{trained[shared[0].hash]} and {shared[0].image}. Remove them from one of the two."
        )
