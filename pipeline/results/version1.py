"""Migrating a ledger and a journal of format version 1. The tables need no change."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pipeline import storage
from pipeline.core.errors import StorageError
from pipeline.core.names import printable
from pipeline.results.units import BASE_TABLES, Covered, Unit, describe
from pipeline.storage import parquet
from pipeline.storage.files import real_folder


class Eviction(NamedTuple):
    """Version 1 removed a unit's rows for these sources before it wrote their replacements."""

    id: str
    night: str
    names: Sequence[str]
    whole: bool  # the unit covered nothing else


def after_evictions(units: dict[str, Unit], evictions: Iterable[Eviction]) -> None:
    for eviction in evictions:
        if unit := units.pop(eviction.id, None):
            gone = set(eviction.names)
            if left := [source for source in unit.covered if source.name not in gone]:
                units[unit.id] = replace(unit, edition=1, **describe(left))


def finish_evictions(output: str, evictions: Iterable[Eviction]) -> None:
    """Remove the rows that a dead run had begun to remove. Safe to repeat."""
    for eviction in evictions:
        for table in BASE_TABLES:
            uri = f"{output}/{table}/night={eviction.night}/{eviction.id}.parquet"
            if eviction.whole:
                storage.delete([uri])
            elif storage.stat(uri):
                rows = parquet.read_table(uri)
                gone = pc.is_in(rows["image"], pa.array(map(printable, eviction.names)))
                parquet.write_table(uri, rows.filter(pc.invert(gone)))


def migrated(units: Collection[Unit]) -> dict[str, Unit]:
    """Add what version 2 knows of each source. Rows keep the names that they have."""
    real, slices = cache(real_folder), Counter(unit.first for unit in units)
    result = {}
    for unit in units:
        covered = [_migrated(source, real) for source in unit.covered]
        if slices[unit.first] < unit.parts:
            # Version 1 cut some shards elsewhere, so the rest is found by image and not by slice.
            covered = [source._replace(version="") for source in covered]
        result[unit.id] = replace(unit, **describe(covered))
    return result


def _migrated(source: Covered, real: Callable[[str], str]) -> Covered:
    source = source._replace(claims=source.labelled if source.labels_version else 0)
    folder = storage.parent_of(source.name)
    if real(folder) != folder or os.path.islink(source.name):
        with suppress(StorageError):
            # A link such as `latest` may lead to another file by now.
            if (entry := storage.stat(source.name)) and entry.version == source.version:
                return source._replace(target=os.path.realpath(source.name))
    return source
