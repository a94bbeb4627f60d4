"""Preparing changes to the units that an OUTPUT holds: rows taken out, scored again, or added."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.core.names import printable
from pipeline.results.output import Output
from pipeline.results.staging import SCORE_TABLES, StagedPart
from pipeline.results.swap import Change, aside
from pipeline.results.tables import UNIT_TABLES
from pipeline.results.units import (
    COUNTS,
    Covered,
    Unit,
    describe,
    more_tables,
    table_file,
    with_counts,
)
from pipeline.storage import parquet

_CONTESTED = "its label also fits another picture, so it was not scored"


def revised(output: Output, parts: Sequence[StagedPart]) -> Change:
    """The change that commits a whole revision."""
    change, names = Change(), {source.name for source in parts[0].covered}
    covered = {source.name: source for source in parts[0].covered}
    for id in parts[0].earlier:
        unit = output.ledger.units[id]
        own = [staged for staged in parts if id in staged.kept]
        kept = {image for staged in own for image in staged.kept[id]}
        unscored = {name for staged in own for name in staged.unscored.get(id, ())}
        sources = [
            _restated(source, covered[source.name], unscored) if source.name in names else source
            for source in unit.covered
            if source.name not in names or _has_image(source, unit, kept)
        ]
        before = sum(source.images for source in unit.covered if source.name in names)
        scores = _rescored(output, own, kept)
        unit = replace(unit, part=0, parts=1)  # its rows no longer follow a slice's bounds
        if len(kept) == before and not scores and sources:
            change.units[id] = replace(unit, **describe(sources))
        else:
            change.extend(_amended(output, unit, sources, names, kept, scores))

    for staged in parts:
        if new := staged.unit:
            change.units[new.id] = new
            change.add += [
                (staged.file(output.uri, "new", table), table_file(output.uri, table, new))
                for table in new.tables
            ]
    return change


def without_sources(output: Output, unit: Unit, names: Collection[str]) -> Change:
    left = [source for source in unit.covered if source.name not in names]
    return _amended(output, unit, left, names, (), {})


def without_scores(output: Output, unit: Unit, images: Collection[str]) -> Change:
    """Leave these images unscored, and their sources' labels to be read again."""
    rows = output.table("images", unit)
    rows = rows.filter(_among(rows, images))
    for name, value in (("has_labels", False), ("remarks", _CONTESTED)):
        column = pa.repeat(value, len(rows))
        rows = rows.set_column(rows.column_names.index(name), name, column)
    touched = set(rows["source"].to_pylist())
    sources = [
        source._replace(labels_version="") if printable(source.name) in touched else source
        for source in unit.covered
    ]
    scores = {table: UNIT_TABLES[table].empty_table() for table in SCORE_TABLES}
    return _amended(output, unit, sources, (), (), scores | {"images": rows})


def _amended(
    output: Output,
    unit: Unit,
    sources: Sequence[Covered],
    emptied: Collection[str],
    kept: Collection[str],
    scores: Mapping[str, pa.Table],
) -> Change:
    """`unit` as it covers `sources`. Of the sources named in `emptied`, only `kept` images stay.

    `scores` replaces the scores of the images in its own `images` table.
    """
    if not sources:
        files = [table_file(output.uri, table, unit) for table in unit.tables]
        return Change(remove=files, units={unit.id: None})

    change, is_lone = Change(), len(unit.covered) == 1
    for table in dict.fromkeys((*unit.tables, *scores)):
        if table in output.missing(unit) or not (emptied or table in scores):
            continue
        rows = output.table(table, unit)
        order = rows["image"].combine_chunks()
        if emptied:
            stays = _among(rows, kept)
            if not is_lone:  # loose files, each named as its image is
                stays = pc.or_(stays, pc.invert(_among(rows, [printable(n) for n in emptied])))
            rows = rows.filter(stays)
        if table in scores:
            others = rows.filter(pc.invert(_among(rows, scores["images"]["image"].to_pylist())))
            rows = pa.concat_tables([others, scores[table]])
        if table == "images":  # readers count on its keeping the order of `detections`
            rows = rows.take(pc.sort_indices(pc.index_in(rows["image"], order)))
            sources = with_counts(sources, rows)
        prepared = f"{aside(output.uri)}/{unit.id}-{table}.parquet"
        parquet.write_table(prepared, rows)
        change.shrink.append((prepared, table_file(output.uri, table, unit)))

    tables = more_tables((*unit.tables, *scores))
    change.units[unit.id] = replace(
        unit, edition=unit.edition + 1, more_tables=tables, **describe(sources)
    )
    return change


def _restated(before: Covered, now: Covered, unscored: Collection[str]) -> Covered:
    counts = {name: getattr(before, name) for name in COUNTS}
    return now._replace(unscored=printable(now.name) in unscored, **counts)


def _has_image(source: Covered, unit: Unit, kept: Collection[str]) -> bool:
    return bool(kept) if unit.first == unit.last else printable(source.name) in kept


def _rescored(
    output: Output, parts: Sequence[StagedPart], images: Collection[str]
) -> dict[str, pa.Table]:
    """The staged scores of these images, or nothing if none of them has any."""
    parts = [staged for staged in parts if any(image in images for image in staged.rescored)]
    scores = {}
    for table in SCORE_TABLES if parts else ():
        files = [parquet.read_table(s.file(output.uri, "rescored", table)) for s in parts]
        rows = pa.concat_tables(files)
        scores[table] = rows.filter(_among(rows, images))
    return scores


def _among(rows: pa.Table, images: Collection[str]) -> pa.ChunkedArray:
    return pc.is_in(rows["image"], pa.array(list(images), pa.string()))
