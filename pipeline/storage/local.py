"""Files on a disk or a network mount."""

import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISDIR, S_ISREG
from typing import IO

from pipeline.core.errors import DeniedError, StorageError
from pipeline.storage.store import Entry, changed_meanwhile

#: The name of a file that is still being written, as a pattern.
PARTIAL_NAME = r"\.[0-9a-f]{32}\.partial"


class LocalStore:
    def stat(self, uri: str) -> Entry | None:
        with _explained("read", uri), suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(uri)
            return _entry(uri, status, os.path.islink(uri)) if S_ISREG(status.st_mode) else None
        return None

    def list_files(self, folder: str, recursive: bool, skip: str | None) -> Iterator[Entry]:
        pending: list[tuple[str, tuple[str, ...]]] = [(folder or "/", ())]
        while pending:
            path, ancestors = pending.pop()
            real = os.path.realpath(path)
            if real == skip or real in ancestors:  # a link back to an ancestor would never end
                continue
            try:
                children = _children(path)
            except StorageError as error:
                if not ancestors:
                    raise
                yield Entry(path, 0, "", 0, fault=str(error))
                continue
            for child in children:
                try:
                    status = child.stat()
                except OSError as error:
                    if child.is_symlink() or not isinstance(error, FileNotFoundError):
                        yield Entry(child.path, 0, "unreadable", 0)  # so that reading reports it
                    continue
                if S_ISREG(status.st_mode):
                    yield _entry(child.path, status, child.is_symlink())
                elif S_ISDIR(status.st_mode) and recursive:
                    pending.append((child.path, (*ancestors, real)))

    def read(self, uri: str, version: str | None) -> bytes:
        with _explained("read", uri), _open(uri, version) as file:
            return file.read()

    @contextmanager
    def open_seekable(self, entry: Entry) -> Iterator[IO[bytes]]:
        with _explained("read", entry.uri), _open(entry.uri, entry.version) as file:
            yield file

    @contextmanager
    def writing(self, uri: str) -> Iterator[IO[bytes]]:
        path = Path(uri)
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")  # pandas skips dotted names
        with _explained("write", uri):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as file:
                    yield file
                    file.flush()
                    os.fsync(file.fileno())  # a marker must not outlive its data in a power cut
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def write_many(self, files: Iterable[tuple[str, bytes]]) -> None:
        made = set()
        for uri, data in files:
            with _explained("write", uri):
                if (folder := os.path.dirname(uri)) not in made:
                    os.makedirs(folder, exist_ok=True)
                    made.add(folder)
                Path(uri).write_bytes(data)
        os.sync()  # syncing each file would take five times as long

    def move(self, source: str, destination: str) -> None:
        with _explained("write", destination):
            os.makedirs(os.path.dirname(destination), exist_ok=True)
            os.replace(source, destination)

    def delete(self, uris: Sequence[str]) -> None:
        for uri in uris:
            with _explained("delete", uri):
                Path(uri).unlink(missing_ok=True)


def _entry(path: str, status: os.stat_result, is_link: bool = False) -> Entry:
    version, target = f"{status.st_size}-{status.st_mtime_ns}", ""
    if is_link:
        target = os.path.realpath(path)
    return Entry(path, status.st_size, version, status.st_mtime, target)


def _children(folder: str) -> list[os.DirEntry[str]]:
    with _explained("list", folder), suppress(FileNotFoundError, NotADirectoryError):
        return list(os.scandir(folder))
    return []


@contextmanager
def _open(path: str, version: str | None) -> Iterator[IO[bytes]]:
    with open(path, "rb") as file:
        if version not in (None, _entry(path, os.fstat(file.fileno())).version):
            raise StorageError(changed_meanwhile(path))
        yield file


@contextmanager
def _explained(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = DeniedError if isinstance(error, PermissionError) else StorageError
        raise kind(
            f"Cannot {action} {path}: {error.strerror or error}. Fix that and run again."
        ) from error
