"""The `inputs` table: the user's own columns, in one file for each manifest or Parquet shard.

These rows owe nothing to a model, so the driver writes them apart from the units. Every file has
the columns of all. `_lookonce/inputs.parquet` says what each was made from, and is written last.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pipeline import storage
from pipeline.core.digest import fingerprint
from pipeline.core.errors import LookonceError
from pipeline.core.threads import threaded_map
from pipeline.storage import parquet
from pipeline.storage.lease import STATE_FOLDER

_STATE = parquet.schema_of(
    origin=parquet.TEXT, version=parquet.TEXT, is_manifest=parquet.FLAG, columns=pa.binary()
)


class Origin(NamedTuple):
    """A manifest or a shard as it is now."""

    name: str
    version: str
    is_manifest: bool
    read: Callable[[], pa.Table | None]


class _Written(NamedTuple):
    origin: str
    version: str  # empty if the file must be made again
    is_manifest: bool
    columns: bytes | None  # its own schema; None if it has no file


class InputTables:
    """Anyone may read. Only the holder of OUTPUT's lease may update or forget."""

    def __init__(self, output: str) -> None:
        self._folder, self._state = f"{output}/inputs", f"{output}/{STATE_FOLDER}/inputs.parquet"
        rows = parquet.read_table(self._state).to_pylist() if storage.stat(self._state) else []
        self._written = {row["origin"]: _Written(**row) for row in rows}
        self._files = set(parquet.table_files(self._folder))

    def manifests(self) -> list[str]:
        return [one.origin for one in self._written.values() if one.is_manifest]

    def files_named_by(self, manifest: str) -> set[str]:
        rows = self._rows(manifest)
        return set(rows["image"].drop_null().to_pylist()) if rows else set()

    def update(self, origins: Iterable[Origin]) -> dict[str, str]:
        """Returns why any could not be read, by name."""
        stale = [origin for origin in origins if not self._is_current(origin)]
        failures: dict[str, str] = {}
        if not stale:
            return failures
        shared, schemas = self._shared_schema(), {}

        def write(origin: Origin) -> _Written | None:
            try:
                rows = origin.read()
            except LookonceError as error:
                failures[origin.name] = str(error)
                return None
            if rows is None:
                storage.delete([self._file(origin.name)])
                return _Written(origin.name, origin.version, origin.is_manifest, None)
            if origin.is_manifest and (earlier := self._rows(origin.name)):
                # An image that has left the manifest stays in OUTPUT, and so do its columns.
                left = earlier.filter(_is_outside(earlier, rows["image"], without_null=True))
                rows = _joined([rows, left]) if len(left) else rows
            parquet.write_table(self._file(origin.name), _fitted(rows, _union([rows.schema])))
            schemas[origin.name] = rows.schema
            columns = rows.schema.remove_metadata().serialize().to_pybytes()
            return _Written(origin.name, origin.version, origin.is_manifest, columns)

        self._written |= {one.origin: one for one in threaded_map(write, stale, 8) if one}
        self._files = set(parquet.table_files(self._folder))
        schema = self._shared_schema()
        unlike = [name for name, own in schemas.items() if not own.equals(schema)]
        self._refit(unlike if schema.equals(shared) else self._written, schema)
        self._save()
        return failures

    def forget(self, names: Iterable[str]) -> None:
        """Remove the rows of these sources, and all those of these manifests."""
        gone = set(names)
        whole = [self._file(name) for name in gone & self._written.keys()]
        if not self._written:
            return
        self._written = {
            name: one._replace(version="") if one.is_manifest else one
            for name, one in self._written.items()
            if name not in gone
        }
        self._save()  # first, so that no file that has lost rows looks current
        storage.delete(whole)
        for manifest in self.manifests():
            if self._file(manifest) in self._files:
                rows = parquet.read_table(self._file(manifest))
                left = rows.filter(_is_outside(rows, pa.array(list(gone), pa.string())))
                if len(left) < len(rows):
                    parquet.write_table(self._file(manifest), left)

    def _is_current(self, origin: Origin) -> bool:
        before = self._written.get(origin.name)
        if before is None or before.version != origin.version:
            return False
        return before.columns is None or self._file(origin.name) in self._files

    def _file(self, origin: str) -> str:
        return f"{self._folder}/{fingerprint(origin)}.parquet"

    def _rows(self, origin: str) -> pa.Table | None:
        """Without the columns that its file has only because others do."""
        if self._file(origin) not in self._files:
            return None
        rows, before = parquet.read_table(self._file(origin)), self._written.get(origin)
        own = _schema(before.columns).names if before and before.columns else rows.column_names
        return rows.select([n for n in rows.column_names if n in own or pc.count(rows[n]).as_py()])

    def _shared_schema(self) -> pa.Schema:
        distinct = dict.fromkeys(one.columns for one in self._written.values() if one.columns)
        return _union(map(_schema, distinct))

    def _refit(self, origins: Iterable[str], schema: pa.Schema) -> None:
        def refit(uri: str) -> None:
            if not (rows := parquet.read_table(uri)).schema.equals(schema):
                parquet.write_table(uri, _fitted(rows, schema))

        list(threaded_map(refit, self._files.intersection(map(self._file, origins)), 8))

    def _save(self) -> None:
        rows = [one._asdict() for one in self._written.values()]
        parquet.write_table(self._state, pa.Table.from_pylist(rows, _STATE))


def _schema(columns: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(columns))


def _is_outside(rows: pa.Table, images: pa.Array, without_null: bool = False) -> pa.ChunkedArray:
    outside = pc.invert(pc.is_in(rows["image"], images))
    return pc.and_(outside, pc.is_valid(rows["image"])) if without_null else outside


def _joined(tables: list[pa.Table]) -> pa.Table:
    schema = _union(table.schema for table in tables)
    return pa.concat_tables(_fitted(table, schema) for table in tables)


def _union(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Every column. One whose types cannot be made to agree is text."""
    types: dict[str, pa.DataType] = {}
    for schema in schemas:
        for column in schema:
            types[column.name] = _wider(types.get(column.name, column.type), column.type)
    return pa.schema(types, parquet.schema_of().metadata)


def _wider(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    with suppress(pa.ArrowException):
        pair = [pa.schema({"": kind}) for kind in (first, second)]
        return pa.unify_schemas(pair, promote_options="permissive").types[0]
    return pa.string()


def _fitted(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    own: Mapping[str, pa.ChunkedArray] = dict(zip(rows.column_names, rows.columns, strict=True))

    def column(field: pa.Field) -> pa.Array | pa.ChunkedArray:
        if field.name not in own or own[field.name].null_count == len(rows):
            return pa.nulls(len(rows), field.type)
        with suppress(pa.ArrowException):
            return own[field.name].cast(field.type, safe=field.type == pa.string())
        values = own[field.name].to_pylist()
        if field.type == pa.string():
            values = [None if value is None else json.dumps(value, default=str) for value in values]
        return pa.array(values, field.type)

    return pa.table(list(map(column, schema)), schema)
