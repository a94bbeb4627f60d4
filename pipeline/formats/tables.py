"""The Parquet tables under OUTPUT: their one schema each, and how they are read and written."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline import storage
from pipeline.core.errors import LookonceError
from pipeline.core.threads import threaded_map
from pipeline.storage.documents import check_version

FORMAT_VERSION = 1
_VERSION_KEY = b"lookonce.format_version"

BOX_COLUMNS = ("x_min", "y_min", "x_max", "y_max")
TIME = pa.timestamp("us", tz="UTC")
_TEXT, _COUNT, _SCORE, _FIGURE, _FLAG = (
    pa.string(),
    pa.int64(),
    pa.float32(),
    pa.float64(),
    pa.bool_(),
)
_BOX = dict.fromkeys(BOX_COLUMNS, pa.float32())
_ORIGIN = {"model": _TEXT, "run": _TEXT, "labelled_at": TIME}


def schema_of(**columns: pa.DataType) -> pa.Schema:
    return pa.schema(columns, metadata={_VERSION_KEY: str(FORMAT_VERSION)})


DETECTIONS = schema_of(image=_TEXT, label=_TEXT, score=_SCORE, **_BOX, verdict=_TEXT, **_ORIGIN)
IMAGES = schema_of(
    image=_TEXT,
    source=_TEXT,
    key=_TEXT,
    width=pa.int32(),
    height=pa.int32(),
    orientation=pa.int8(),
    status=_TEXT,
    error=_TEXT,
    detections=pa.int32(),
    has_labels=_FLAG,
    label_id=_TEXT,
    content_hash=_TEXT,
    remarks=_TEXT,
    **_ORIGIN,
)
MATCHES = schema_of(
    image=_TEXT,
    label=_TEXT,
    score=_FIGURE,
    outcome=_TEXT,
    **_BOX,
    iou=_SCORE,
    true_label=_TEXT,
    coco_hits=pa.int16(),
    coco_ignored=pa.int16(),
    model=_TEXT,
    run=_TEXT,
)
AP = schema_of(
    model=_TEXT,
    protocol=_TEXT,
    label=_TEXT,
    ap=_FIGURE,
    truths=_COUNT,
    ap_low=_FIGURE,
    ap_high=_FIGURE,
    ap50=_FIGURE,
    ap75=_FIGURE,
    iou=_TEXT,
    score_floor=_FIGURE,
    images=_COUNT,
)
AP_HISTORY = AP.append(pa.field("run", _TEXT))
RUNS = schema_of(
    run=_TEXT,
    command=_TEXT,
    status=_TEXT,
    started_at=TIME,
    finished_at=TIME,
    seconds=_FIGURE,
    startup_seconds=_FIGURE,
    images=_COUNT,
    errors=_COUNT,
    empty_images=_COUNT,
    detections=_COUNT,
    units=_COUNT,
    skipped_images=_COUNT,
    images_per_second=_FIGURE,
    model=_TEXT,
    device=_TEXT,
    precision=_TEXT,
    workers=_COUNT,
    boxes_per_class=_TEXT,
    mean_score=_FIGURE,
    reference_map=_FIGURE,
    problems=pa.list_(_TEXT),
    flags=pa.list_(_TEXT),
    settings=_TEXT,
    versions=_TEXT,
    statistics=_TEXT,
)

#: The tables to which each unit of work adds one file.
UNIT_TABLES = {"detections": DETECTIONS, "matches": MATCHES, "images": IMAGES}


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
    with storage.writing(uri) as file, pq.ParquetWriter(file, schema, compression="zstd") as writer:
        yield writer


def write_table(uri: str, table: pa.Table) -> None:
    with table_writer(uri, table.schema) as writer:
        writer.write_table(table)


def read_table(uri: str, columns: Sequence[str] | None = None) -> pa.Table:
    try:
        file = pq.ParquetFile(pa.BufferReader(storage.read(uri)))
        version = int((file.schema_arrow.metadata or {}).get(_VERSION_KEY, FORMAT_VERSION))
        check_version(uri, version, FORMAT_VERSION)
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
    uris = (entry.uri for entry in storage.list_files(folder))
    return [uri for uri in uris if not storage.name_of(uri).startswith((".", "_"))]


def read_folder(folder: str, schema: pa.Schema) -> pa.Table:
    return read_tables(table_files(folder), schema)
