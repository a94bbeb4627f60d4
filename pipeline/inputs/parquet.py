"""Images stored in a Parquet column, as Hugging Face and img2dataset write them."""

import os
import tempfile
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate, islice
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline import storage
from pipeline.core.limits import MIB
from pipeline.core.records import MISSING, Sample
from pipeline.storage import Entry
from pipeline.storage.archives import Archive, Member, blaming_the_shard, check_expansion

_IMAGE_COLUMNS = ("image", "img", "jpg", "jpeg", "png", "webp", "bytes", "image_bytes", "content")
_NAME_COLUMNS = ("key", "path", "file_name", "filename", "name", "image_id", "id")
_LARGEST_ADDRESSABLE_GROUP = 256 * MIB  # reaching a row costs all of its group that precedes it


@dataclass(kw_only=True)
class ParquetShard(Archive):
    table: pq.ParquetFile  # its rows are in the order of `members`


@contextmanager
def open_parquet(entry: Entry) -> Iterator[Archive]:
    """Index a Parquet shard, with each row's image as a member."""
    with open_parquet_rows(entry, storage.open_seekable) as rows:
        archive = ParquetShard(all_images=True, table=rows.table)
        archive.addressable = rows.largest_group <= _LARGEST_ADDRESSABLE_GROUP
        for row, name in enumerate(rows.names()):
            archive.add(name, Member(rows.mean_size, partial(rows.read, row), place=row))
        yield archive


@contextmanager
def open_parquet_rows(
    entry: Entry, opening: Callable[[Entry], AbstractContextManager[IO[bytes]]]
) -> Iterator["ParquetImages"]:
    with opening(entry) as file, ExitStack() as cleanup, blaming_the_shard(entry):
        rows = ParquetImages(file, cleanup)
        check_expansion(rows.unpacked_bytes, entry)
        yield rows


def missing_if_null(sample: Sample) -> Sample:
    """img2dataset leaves a null in the row of a download that failed."""
    if sample.data or sample.fault:
        return sample
    return replace(sample, fault=f"{MISSING}the row holds no image, as after a failed download")


class ParquetImages:
    """The images of a Parquet file, by row.

    Parquet can only be streamed from the start of a row group. So rows in order come from one
    stream, and a step back copies that row's group to a temporary file, once.
    """

    def __init__(self, file: IO[bytes], cleanup: ExitStack) -> None:
        self.table = pq.ParquetFile(file, buffer_size=MIB, pre_buffer=False)
        self._column = image_bytes_column(self.table.schema_arrow)
        self.image_column = (self._column or "").partition(".")[0]
        layout = self.table.metadata
        groups = list(map(layout.row_group, range(layout.num_row_groups)))
        self.unpacked_bytes = sum(group.total_byte_size for group in groups)
        self.largest_group = max((group.total_byte_size for group in groups), default=0)
        self.mean_size = self.unpacked_bytes // max(layout.num_rows, 1)
        self._starts = [0, *accumulate(group.num_rows for group in groups)]
        self._stream: Iterator[bytes | None] | None = None
        self._next_row = 0  # of the stream
        self._copy = cache(lambda: cleanup.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
        self._copied: dict[int, tuple[int, int]] = {}  # offset and size, by row

    def read(self, row: int) -> bytes:
        group = bisect_right(self._starts, row) - 1
        if row < self._next_row:
            return self._read_copy(row, group)
        if self._stream is None or self._starts[group] > self._next_row:
            self._stream = self._values(self._column or "", range(group, len(self._starts) - 1))
            self._next_row = self._starts[group]
        skipped, self._next_row = row - self._next_row, row + 1
        return next(islice(self._stream, skipped, None)) or b""

    def _read_copy(self, row: int, group: int) -> bytes:
        copy = self._copy()
        if row not in self._copied:
            copy.seek(0, os.SEEK_END)
            images = self._values(self._column or "", [group])
            for number, data in enumerate(images, self._starts[group]):
                self._copied[number] = copy.tell(), copy.write(data or b"")
        offset, size = self._copied[row]
        copy.seek(offset)
        return copy.read(size)

    def _values(self, column: str, groups: Sequence[int] | None = None) -> Iterator:
        top, _, nested = column.partition(".")
        for batch in self.table.iter_batches(32, groups, [column], use_threads=False):
            for value in batch[top].to_pylist():
                yield value[nested] if nested and value else value

    def names(self) -> list[str]:
        """Each row's own name where it has one that no other row shares, else its number."""
        if not self._column:
            return []
        top = self.image_column
        leaves = {self.table.schema.column(i).path for i in range(len(self.table.schema))}
        names: list[str] = [""] * self.table.metadata.num_rows
        for column in (f"{top}.path", *_NAME_COLUMNS):
            if column in leaves and not any(names):
                names = ["" if value is None else str(value) for value in self._values(column)]
        if top in ("jpg", "jpeg", "png", "webp"):  # img2dataset names the column for the format
            names = [name and f"{name}.{top}" for name in names]
        uses = Counter(names)
        return [
            name if name and uses[name] == 1 else f"row-{row}/{name}".rstrip("/")
            for row, name in enumerate(names)
        ]


def image_bytes_column(schema: pa.Schema) -> str | None:
    """The path of the column that holds encoded images, if there is one."""
    found = {}
    for column in schema:
        if pa.types.is_struct(column.type) and column.type.get_field_index("bytes") >= 0:
            found[column.name] = f"{column.name}.bytes"
        elif column.type in (pa.binary(), pa.large_binary(), pa.binary_view()):
            found[column.name] = column.name
    usual = [path for name in _IMAGE_COLUMNS for key, path in found.items() if key.lower() == name]
    if not usual and len(found) > 1:
        raise ValueError(f"any of {', '.join(found)} may hold the images; call one `image`")
    return next(iter(usual or found.values()), None)
