"""The user's own columns, of a manifest or a Parquet shard, as rows of the `inputs` table."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pipeline import storage
from pipeline.core.names import printable
from pipeline.inputs.manifests.columns import is_text
from pipeline.inputs.parquet import open_parquet_rows
from pipeline.storage import Entry
from pipeline.storage.addresses import without_signatures

_LARGEST_BINARY = 1024  # bytes a row. More is another picture, such as a mask


def inputs_rows(images: pa.Array, own: pa.Table) -> pa.Table:
    """`image`, and then the columns as they are, less any signature in a URL."""
    names = distinct_names(["image", *own.column_names])
    return pa.table([images.cast(pa.string()), *map(_unsigned, own.columns)], names)


def rows_of_shard(entry: Entry, name: str) -> pa.Table | None:
    """None if the shard has nothing but its images. Their bytes are not fetched."""
    with open_parquet_rows(entry, storage.open_in_part) as rows:
        layout, pictures = rows.table.metadata, {rows.image_column}
        for number in range(layout.num_columns):
            leaf = layout.schema.column(number)
            groups = map(layout.row_group, range(layout.num_row_groups))
            if leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE":
                size = sum(group.column(number).total_uncompressed_size for group in groups)
                if size > _LARGEST_BINARY * layout.num_rows:
                    pictures.add(leaf.path.partition(".")[0])
        own = [column for column in rows.table.schema_arrow.names if column not in pictures]
        if not own or not rows.image_column:
            return None
        images = [printable(f"{name}#{key.removeprefix('./')}") for key in rows.names()]
        return inputs_rows(pa.array(images, pa.string()), rows.table.read(own, use_threads=False))


def distinct_names(names: Iterable[str]) -> list[str]:
    """A name that is taken gets `_2`, and a column with none is `column_N`."""
    taken: dict[str, None] = {}
    for position, given in enumerate(names, 1):
        name, count = given or f"column_{position}", 1
        while name in taken:
            count += 1
            name = f"{given or 'column'}_{count}"
        taken[name] = None
    return list(taken)


def _unsigned(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if is_text(column.type):
        column = column.cast(pa.string())
        if not pc.any(pc.match_substring_regex(column, r"://.*[?@]")).as_py():
            return column
    elif not (pa.types.is_nested(column.type) and "string" in str(column.type)):
        return column
    chunks = [pa.array(_cleaned(chunk.to_pylist()), column.type) for chunk in column.chunks]
    return pa.chunked_array(chunks, column.type)


def _cleaned(value: Any) -> Any:
    if isinstance(value, str):
        return without_signatures(value)
    if isinstance(value, dict):
        return {name: _cleaned(inner) for name, inner in value.items()}
    return type(value)(map(_cleaned, value)) if isinstance(value, list | tuple) else value
