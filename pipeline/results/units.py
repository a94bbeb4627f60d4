"""A unit is a slice of a shard or a video, or a group of loose files: one file in each table."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.core.names import printable
from pipeline.inputs.sources import Source

BASE_TABLES = ("detections", "matches", "images")
COUNTS = ("images", "errors", "labelled", "claims")


class Covered(NamedTuple):
    """A source as a unit saw it, and what the unit found there."""

    name: str
    version: str
    labels_version: str
    splits: Sequence[str]
    images: int = 0
    errors: int = 0
    labelled: int = 0
    claims: int = 0  # images that took one of the labels named by --labels
    target: str = ""  # the file that `name` leads to, if that is another
    unscored: bool = False  # it has labels that only the unit's own model could be scored on

    @classmethod
    def of(cls, source: Source) -> "Covered":
        entry, splits = source.entry, list(source.splits)
        return cls(source.name, source.version, source.labels_version, splits, target=entry.target)

    @property
    def identity(self) -> str:
        return self.target or self.name


@dataclass(frozen=True, kw_only=True, slots=True)
class Unit:
    id: str  # a fingerprint of its input, labels, model and settings
    night: str
    run: str
    model: str
    min_score: float
    thresholds: str  # which thresholds its verdicts follow; empty for none
    part: int = 0
    parts: int = 1
    edition: int = 0  # how often rows were taken from it or scored again
    more_tables: str = ""  # beyond `BASE_TABLES`, separated by spaces
    # The sources stay as JSON until a run's input falls between the first and the last of them.
    sources: str
    first: str
    last: str
    links: int = 0
    images: int
    errors: int
    labelled: int
    claims: int = 0

    @property
    def covered(self) -> list[Covered]:
        return [Covered(*fields) for fields in json.loads(self.sources)]

    @property
    def tables(self) -> tuple[str, ...]:
        return (*BASE_TABLES, *self.more_tables.split())

    @property
    def stamp(self) -> str:
        """Changes whenever its images or their scores do."""
        return f"{self.id}-{self.run}-{self.edition}"


def describe(covered: Sequence[Covered]) -> dict[str, Any]:
    """The fields of a unit that follow from its sources."""
    names = [printable(source.name) for source in covered]
    return {
        "sources": json.dumps(covered),
        "first": min(names),
        "last": max(names),
        "links": sum(bool(source.target) for source in covered),
        **{count: sum(getattr(source, count) for source in covered) for count in COUNTS},
    }


def with_counts(covered: Iterable[Covered], images: pa.Table) -> list[Covered]:
    """Each source with the counts of its rows in `images`."""
    counts: dict[str, list[int]] = {}
    for row in images.select(["source", "status", "has_labels", "label_id"]).to_pylist():
        facts = True, row["status"] != "ok", row["has_labels"], row["label_id"] is not None
        so_far = counts.get(row["source"], [0] * 4)
        counts[row["source"]] = [count + fact for count, fact in zip(so_far, facts, strict=True)]
    counted = []
    for source in covered:
        total, errors, labelled, claims = counts.get(printable(source.name), [0] * 4)
        counted.append(
            source._replace(images=total, errors=errors, labelled=labelled, claims=claims)
        )
    return counted


def more_tables(names: Iterable[str]) -> str:
    return " ".join(sorted(set(names) - set(BASE_TABLES)))


def table_file(output: str, table: str, unit: Unit) -> str:
    return f"{output}/{table}/night={unit.night}/{unit.id}.parquet"
