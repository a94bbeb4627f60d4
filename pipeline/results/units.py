"""A unit is a shard, a slice of one, or a group of loose files: one file in each table."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pipeline.core.names import printable
from pipeline.inputs.sources import Source


class Covered(NamedTuple):
    """A source as a unit saw it, and what the unit found there."""

    uri: str
    version: str
    labels_version: str
    splits: Sequence[str]
    images: int = 0
    errors: int = 0
    labelled: int = 0

    @classmethod
    def of(cls, source: Source, images: int = 0, errors: int = 0, labelled: int = 0) -> "Covered":
        entry, splits = source.entry, list(source.splits)
        return cls(
            entry.uri, entry.version, source.labels_version, splits, images, errors, labelled
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class Unit:
    id: str  # a fingerprint of its input, labels, model and settings
    night: str
    run: str
    model: str
    min_score: float
    thresholds: str  # which thresholds its verdicts follow; empty for none
    part: int
    parts: int
    # The sources stay as JSON until a run's input falls between the first and the last of them.
    sources: str
    first: str
    last: str
    images: int
    errors: int
    labelled: int

    @property
    def covered(self) -> list[Covered]:
        return [Covered(*fields) for fields in json.loads(self.sources)]

    def without(self, uris: Collection[str]) -> "Unit | None":
        left = [source for source in self.covered if source.uri not in uris]
        return replace(self, **describe(left)) if left else None


def describe(covered: Sequence[Covered]) -> dict[str, Any]:
    """The fields of a unit that follow from its sources."""
    uris = [printable(source.uri) for source in covered]
    return {
        "sources": json.dumps(covered),
        "first": min(uris),
        "last": max(uris),
        "images": sum(source.images for source in covered),
        "errors": sum(source.errors for source in covered),
        "labelled": sum(source.labelled for source in covered),
    }


class Eviction(NamedTuple):
    """The rows that an earlier unit holds for some of its sources must go."""

    id: str
    night: str
    uris: Sequence[str]
    whole: bool  # the unit covers nothing else


def table_file(output: str, table: str, unit: Unit | Eviction) -> str:
    return f"{output}/{table}/night={unit.night}/{unit.id}.parquet"
