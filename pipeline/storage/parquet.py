"""Parquet files that carry a format version, and folders of them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.core.errors import LookonceError
from pipeline.core.threads import threaded_map
from pipeline.storage import files
from pipeline.storage.documents import check_version

FORMAT_VERSION = 1
_VERSION_KEY = b"lookonce.format_version"

BOX_COLUMNS = ("x_min", "y_min", "x_max", "y_max")
TEXT, COUNT, SCORE, FIGURE, FLAG = pa.string(), pa.int64(), pa.float32(), pa.float64(), pa.bool_()
TIME = pa.timestamp("us", tz="UTC")
BOX = dict.fromkeys(BOX_COLUMNS, pa.float32())


def schema_of(version: int = FORMAT_VERSION, /, **columns: pa.DataType) -> pa.Schema:
    return pa.schema(columns, metadata={_VERSION_KEY: str(version)})


def version_of(schema: pa.Schema) -> int:
    return int((schema.metadata or {}).get(_VERSION_KEY, FORMAT_VERSION))


def build(schema: pa.Schema, columns: Mapping[str, Any], **constants: Any) -> pa.Table:
    """A table from arrays and from values that every row shares. Other columns are null."""
    rows = len(next(iter(columns.values())))

    def column(field: pa.Field) -> pa.Array:
        if field.name not in columns:
            return pa.repeat(pa.scalar(constants.get(field.name), field.type), rows)
        values = columns[field.name]
        if isinstance(values, pa.Array | pa.ChunkedArray):
            return values.cast(field.type)
        return pa.array(values, field.type)

    return pa.Table.from_arrays([column(field) for field in schema], schema=schema)


def box_columns(boxes: Any) -> dict[str, Any]:
    return dict(zip(BOX_COLUMNS, boxes.astype("float32").T, strict=True))


@contextmanager
def table_writer(uri: str, schema: pa.Schema) -> Iterator[pq.ParquetWriter]:
    with files.writing(uri) as file, pq.ParquetWriter(file, schema, compression="zstd") as writer:
        yield writer


def write_table(uri: str, table: pa.Table) -> None:
    with table_writer(uri, table.schema) as writer:
        writer.write_table(table)


def read_table(
    uri: str, columns: Sequence[str] | None = None, supported: int = FORMAT_VERSION
) -> pa.Table:
    try:
        file = pq.ParquetFile(pa.BufferReader(files.read(uri)))
        check_version(uri, version_of(file.schema_arrow), supported)
        return file.read(columns, use_threads=False)
    except (pa.ArrowInvalid, OSError) as error:
        raise LookonceError(f"{uri} is not a readable Parquet file. Restore it.") from error


def read_tables(uris: Iterable[str], schema: pa.Schema, columns: Sequence[str] = ()) -> pa.Table:
    """Several files of one table as one, in the order given."""
    names = list(columns or schema.names)
    parts = threaded_map(lambda uri: read_table(uri, names), uris)
    return pa.concat_tables([schema.empty_table().select(names), *parts])


def table_files(folder: str) -> list[str]:
    """The files that pandas would read."""
    uris = (entry.uri for entry in files.list_files(folder))
    return [uri for uri in uris if not files.name_of(uri).startswith((".", "_"))]
