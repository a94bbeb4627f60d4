"""Reading one slice's bytes from a shard that was indexed elsewhere."""

import struct
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import IO, Any

from pipeline import storage
from pipeline.core.kinds import suffix_of
from pipeline.inputs.parquet import ParquetImages, missing_if_null
from pipeline.inputs.reader import Slice
from pipeline.storage.archives import blaming_the_shard

_ZIP_HEADER = struct.Struct("<4s22xHH")  # signature, and the lengths of the name and the extras


def fetched(piece: Slice) -> Slice:
    """The slice with its images' bytes, if `read_slices` deferred them."""
    if not piece.places:
        return piece
    entry = piece.sources[0].entry
    with storage.open_seekable(entry) as file, ExitStack() as cleanup, blaming_the_shard(entry):
        read = _reader(file, suffix_of(entry.uri), cleanup)
        samples = [
            sample if sample.fault else replace(sample, data=read(*place))
            for sample, place in zip(piece.samples, piece.places, strict=True)
        ]
    if suffix_of(entry.uri) == "parquet":
        samples = list(map(missing_if_null, samples))
    return replace(piece, samples=samples, places=[])


def _reader(file: IO[bytes], suffix: str, cleanup: ExitStack) -> Callable[[Any, int], bytes]:
    if suffix == "parquet":
        images = ParquetImages(file, cleanup)
        return lambda row, _size: images.read(row)
    return partial(_read_zipped if suffix == "zip" else _read_range, file)


def _read_range(file: IO[bytes], offset: int, size: int) -> bytes:
    file.seek(offset)
    if len(data := file.read(size)) < size:
        raise EOFError(f"it ends before byte {offset + size:,}")
    return data


def _read_zipped(file: IO[bytes], info: zipfile.ZipInfo, size: int) -> bytes:
    """`ZipFile` would first read the whole directory again."""
    header = _read_range(file, info.header_offset, _ZIP_HEADER.size)
    signature, name_length, extra_length = _ZIP_HEADER.unpack(header)
    if signature != b"PK\x03\x04":
        raise zipfile.BadZipFile(f"no header at byte {info.header_offset:,}")
    file.seek(name_length + extra_length, 1)
    with zipfile.ZipExtFile(file, "r", info) as member:
        return member.read(size + 1)
