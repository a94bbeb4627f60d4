"""Tar and zip shards, each opened as a set of named files. Nothing is ever extracted."""

import bz2
import gzip
import lzma
import os
import tarfile
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO, Any, NamedTuple

import pyarrow as pa

from pipeline import storage
from pipeline.core.errors import ShardError
from pipeline.core.kinds import suffix_of
from pipeline.core.limits import MAX_EXPANSION, MIB, unpacked_limit
from pipeline.core.names import printable
from pipeline.storage import Entry

_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": partial(pa.input_stream, compression="zstd"),
}
_ZIP_METHODS = {9: "Deflate64 (Windows' choice for large zips)", 93: "Zstandard", 98: "PPMd"}
_WINDOWS = 0  # as a zip names the system that made it
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError, ValueError)


class Member(NamedTuple):
    """A file that can be read, in a shard or on its own."""

    size: int
    read: Callable[[], bytes]
    version: str = ""
    place: Any = None  # where a shard keeps it: a tar offset, a `ZipInfo` or a Parquet row

    @classmethod
    def of(cls, entry: Entry) -> "Member":
        return cls(entry.size, partial(storage.read, entry.uri, entry.version), entry.version)


@dataclass
class Archive:
    members: dict[str, Member] = field(default_factory=dict)
    all_images: bool = False  # Parquet rows are images whatever they are called
    remarks: Counter[str] = field(default_factory=Counter)
    aliases: dict[str, str] = field(default_factory=dict)  # other keys that stored rows may have
    addressable: bool = False  # a member can be read from its place, without all that precedes it

    def find(self, key: str) -> Member | None:
        """The member behind the `key` of a stored row."""
        return self.members.get(key) or self.members.get(self.aliases.get(key, ""))

    def add(self, name: str, member: Member) -> None:
        name = printable(name).removeprefix("./")
        if name in self.members:
            self.remarks["a name repeats within a shard; as tar does, the last was used"] += 1
        self.members[name] = member


@contextmanager
def open_archive(entry: Entry) -> Iterator[Archive]:
    """Index a tar or zip. A damaged one raises `ShardError`, here or when a member is read."""
    with storage.open_seekable(entry) as file, ExitStack() as cleanup, blaming_the_shard(entry):
        if suffix_of(entry.uri) == "zip":
            yield _index_zip(file, entry)
        else:
            plain = _uncompressed(file, entry, cleanup)
            yield replace(_index_tar(plain), addressable=plain is file)


@contextmanager
def blaming_the_shard(entry: Entry) -> Iterator[None]:
    """Turn a format library's complaint into a `ShardError`."""
    try:
        yield
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise  # the disk's fault, not the shard's
        cause = str(error).partition("\n")[0]
        raise ShardError(
            f"{entry.uri} is cut short or damaged ({cause}). "
            "Replace it, or set it aside with --exclude."
        ) from error


def _uncompressed(file: IO[bytes], entry: Entry, cleanup: ExitStack) -> IO[bytes]:
    """Labels may lie anywhere in a tar, so a compressed one is unpacked to where it can seek."""
    start = file.read(6)
    file.seek(0)
    for signature, decompress in _DECOMPRESSORS.items():
        if start.startswith(signature):
            packed, plain = decompress(file), cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            while chunk := packed.read(MIB):
                plain.write(chunk)
                check_expansion(plain.tell(), entry)
            plain.seek(0)
            return plain
    return file


def check_expansion(unpacked_bytes: int, entry: Entry) -> None:
    if unpacked_bytes > unpacked_limit(entry.size):
        raise ShardError(
            f"{entry.uri} unpacks to more than {MAX_EXPANSION} times its size. "
            "If that is intended, store it without compression."
        )


def _index_tar(file: IO[bytes]) -> Archive:
    def read(offset: int, size: int) -> bytes:
        file.seek(offset)
        return file.read(size)

    archive = Archive()
    start: int | None = 0
    while start is not None:  # tars joined with `cat` hold several end markers
        file.seek(start)
        with tarfile.open(fileobj=file, mode="r:") as tar:
            for info in tar:
                if info.isreg() and not info.issparse():
                    reader = partial(read, info.offset_data, info.size)
                    archive.add(info.name, Member(info.size, reader, place=info.offset_data))
                elif target := archive.members.get(_link_target(info)):
                    archive.add(info.name, target)
                elif not info.isdir():
                    archive.remarks["a link or special file in a shard was skipped"] += 1
            start = _after_end_marker(file, tar.offset)
    return archive


def _link_target(info: tarfile.TarInfo) -> str:
    folder = os.path.dirname(info.name) if info.issym() else ""
    return os.path.normpath(os.path.join(folder, printable(info.linkname)))


def _after_end_marker(file: IO[bytes], offset: int) -> int | None:
    """Where another tar starts, if one does. `tarfile` takes a cut or a bad header for the end."""
    file.seek(offset)
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError(f"no header or end marker at byte {offset:,}")
    while block := file.read(tarfile.BLOCKSIZE):
        if any(block):
            return file.tell() - len(block)
    return None


def _index_zip(file: IO[bytes], entry: Entry) -> Archive:
    def read(info: zipfile.ZipInfo) -> bytes:
        try:
            with zipped.open(info) as member:
                return member.read(info.file_size + 1)
        except (RuntimeError, NotImplementedError) as error:
            method = _ZIP_METHODS.get(info.compress_type, f"method {info.compress_type}")
            cause = "is encrypted" if info.flag_bits & 1 else f"is compressed with {method}"
            raise ShardError(
                f"{entry.uri} {cause}, which cannot be read. "
                "Unpack it, or save it as a tar or a plain zip."
            ) from error

    zipped, archive = zipfile.ZipFile(file), Archive()
    archive.addressable = all(map(_is_plainly_zipped, zipped.infolist()))
    check_expansion(sum(info.file_size for info in zipped.infolist()), entry)
    for info in zipped.infolist():
        if not info.is_dir():
            name = _zip_name(info)
            if info.create_system == _WINDOWS and (escaped := printable(name)) != name:
                name = name.encode(errors="surrogateescape").decode("cp850")  # not UTF-8 after all
                archive.aliases[escaped] = name
            archive.add(name, Member(info.file_size, partial(read, info), place=info))
    return archive


def _is_plainly_zipped(info: zipfile.ZipInfo) -> bool:
    encrypted = info.flag_bits & 1
    return not encrypted and info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


def _zip_name(info: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without the flag that says so; Windows writes `\\`."""
    name = info.filename.replace("\\", "/")
    if info.flag_bits & 0x800:
        return name
    return name.encode("cp437", errors="replace").decode(errors="surrogateescape")
