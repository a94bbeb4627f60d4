"""A manifest's file as a table. Text is never read as numbers or dates, so `007` stays `007`."""

import csv
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from io import BytesIO, TextIOWrapper
from itertools import islice, takewhile

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline import storage
from pipeline.core.errors import UsageError
from pipeline.core.kinds import suffix_of
from pipeline.core.limits import MAX_MANIFEST_BYTES, MIB
from pipeline.core.threads import chunks
from pipeline.inputs.manifests.columns import is_called, is_usual_name, looks_like_place
from pipeline.inputs.own_columns import distinct_names
from pipeline.inputs.parquet import image_bytes_column
from pipeline.storage import Entry
from pipeline.storage.archives import blaming_the_shard

_LISTS, _TABLES, _JSON_LINES = ("txt", "lst", "list"), ("csv", "tsv"), ("jsonl", "ndjson")
_DELIMITERS = ",;\t|"
_HEAD_ROWS = 100  # from which the delimiter and the header are told
_CHUNK_ROWS = 1 << 16


def is_manifest(entry: Entry, asked: str | None) -> bool:
    """A Parquet file is one if it holds no images, or if `asked` names a column of text."""
    if (suffix := suffix_of(entry.uri)) != "parquet":
        return suffix in (*_LISTS, *_TABLES, *_JSON_LINES)
    with storage.open_in_part(entry) as file, suppress(ValueError, OSError):
        schema = pq.ParquetFile(file).schema_arrow
        held = image_bytes_column(schema)
        return held is None or (asked in schema.names and asked != held.partition(".")[0])
    return False  # reading it as a shard says what is wrong


def read_manifest(entry: Entry, asked: str | None) -> pa.Table:
    suffix, where = suffix_of(entry.uri), entry.uri
    if suffix == "parquet":
        return _read_parquet(entry)
    _check_size(entry.size, where)
    data = storage.read(entry.uri, entry.version)
    try:
        if b"\0" in data:
            raise UnicodeError
        if suffix in _TABLES:
            return _read_csv(data, asked, where)
        return _read_json_lines(data, where) if suffix in _JSON_LINES else _read_list(data, asked)
    except UnicodeError as error:
        raise UsageError(f"{where} is not UTF-8 text. Save it as UTF-8.") from error


def _check_size(size: int, where: str) -> None:
    if size > MAX_MANIFEST_BYTES:
        raise UsageError(f"{where} holds more than {MAX_MANIFEST_BYTES // MIB:,} MiB. Split it.")


def _lines(data: bytes) -> TextIOWrapper:
    return TextIOWrapper(BytesIO(data), "utf-8-sig", newline="")


def _read_parquet(entry: Entry) -> pa.Table:
    with storage.open_seekable(entry) as file, blaming_the_shard(entry):
        parquet = pq.ParquetFile(file)
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        _check_size(sum(group.total_byte_size for group in groups), entry.uri)
        return parquet.read(use_threads=False)


def _read_list(data: bytes, asked: str | None) -> pa.Table:
    places = (line.strip().strip('"') for line in _lines(data))
    listed = [place for place in places if place and (place[0] != "#" or looks_like_place(place))]
    has_header = bool(listed) and _is_heading(listed[0], asked)
    return pa.table({asked or "path": pa.array(listed[has_header:], pa.string())})


def _read_json_lines(data: bytes, where: str) -> pa.Table:
    columns: dict[str, list] = {}
    lines = ((number, line) for number, line in enumerate(_lines(data), 1) if line.strip())
    rows = 0
    for rows, (number, line) in enumerate(lines, 1):
        try:
            record = json.loads(line)
            fields = {"path": record}.items() if isinstance(record, str) else record.items()
        except (ValueError, AttributeError, RecursionError) as error:
            raise UsageError(
                f"{where}, line {number}, is not a JSON object. Write one on each line."
            ) from error
        for name, value in fields:
            column = columns.setdefault(name, [])
            column += [None] * (rows - 1 - len(column))
            column.append(value)
    return pa.table({n: _typed(own + [None] * (rows - len(own))) for n, own in columns.items()})


def _typed(values: list) -> pa.Array:
    """Values that no one Parquet type holds become JSON."""
    with suppress(pa.ArrowException, OverflowError):
        array = pa.array(values)
        if "struct<>" not in str(array.type):
            return array
    return pa.array([v if v is None or isinstance(v, str) else json.dumps(v) for v in values])


def _read_csv(data: bytes, asked: str | None, where: str) -> pa.Table:
    delimiter, width, head = _layout(data, where)
    start = _header_row(head, width, asked)
    header = head[start] if start is not None else []
    width = max(width, len(header))
    names = distinct_names([name.strip() for name in header] + [""] * (width - len(header)))

    def cells() -> Iterator[list]:
        rows = _rows(data, delimiter, where)
        for line, row in islice(rows, 0 if start is None else start + 1, None):
            if any(map(str.strip, row[width:])):
                raise UsageError(
                    f"{where}, line {line}, has {len(row)} values for {width} columns. "
                    f"Put quotes around any value that holds {delimiter!r}."
                )
            if row != header:  # files that were joined repeat it
                yield row if len(row) == width else (row + [None] * width)[:width]

    schema = pa.schema(dict.fromkeys(names, pa.string()))
    parts = (
        pa.table(list(zip(*some, strict=True)), schema) for some in chunks(cells(), _CHUNK_ROWS)
    )
    table = pa.concat_tables([schema.empty_table(), *parts])
    # Spreadsheets write columns with no name and no values.
    unnamed = [n for n, given in zip(names, header, strict=False) if not given.strip()]
    return table.drop_columns([n for n in unnamed if not any(table[n].unique().to_pylist())])


def _rows(data: bytes, delimiter: str, where: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the number of its last line."""
    reader = csv.reader(_lines(data), delimiter=delimiter, strict=True)
    try:
        yield from ((reader.line_num, row) for row in reader if any(map(str.strip, row)))
    except csv.Error as error:
        raise UsageError(f"{where}, line {reader.line_num}: {error}. Check its quotes.") from error


def _layout(data: bytes, where: str) -> tuple[str, int, list[list[str]]]:
    """The delimiter that cuts the most rows alike, their width, and the first rows."""
    layouts, refusals = [], []
    for delimiter in _DELIMITERS:
        try:
            head = [row for _, row in islice(_rows(data, delimiter, where), _HEAD_ROWS)]
        except UsageError as error:
            refusals.append(error)
            continue
        widths = Counter(map(len, reversed(head))).most_common(1) or [(1, 0)]
        width, alike = widths[0]
        merit = (width > 1, alike, width) if width > 1 else (False, alike, 1)
        layouts.append((merit, (delimiter, width, head)))
    best = max(layouts, key=lambda layout: layout[0], default=None)
    if best is None or (refusals and best[1][1] == 1 and _holds_delimiters(best[1][2][:1])):
        raise refusals[0]
    return best[1]


def _holds_delimiters(rows: Iterable[Sequence[str]]) -> bool:
    return any(delimiter in cell for row in rows for cell in row for delimiter in _DELIMITERS)


def _header_row(head: Sequence[Sequence[str]], width: int, asked: str | None) -> int | None:
    """It may follow a title, and there is none if the first row already names an image."""

    def merit(number: int) -> tuple[bool, int]:
        row = head[number]
        is_known = len(row) >= width and any(_is_heading(cell, asked) for cell in row)
        return is_known, sum(bool(cell.strip()) for cell in row)

    leading = takewhile(lambda n: not any(map(looks_like_place, head[n])), range(len(head)))
    return max(leading, key=merit, default=None)


def _is_heading(cell: str, asked: str | None) -> bool:
    return is_called(cell, asked) if asked else is_usual_name(cell)
