"""What a place to keep files must offer. Every fault is raised as `StorageError`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import IO, NamedTuple, Protocol


class Entry(NamedTuple):
    """A file as a listing saw it."""

    uri: str
    size: int
    version: str  # changes when the content does
    modified: float  # seconds, on the store's own clock
    target: str = ""  # for a link to a file, that file's real path
    fault: str = ""  # for a folder that could not be listed, why


class Store(Protocol):
    def stat(self, uri: str) -> Entry | None: ...

    def list_files(self, folder: str, recursive: bool, skip: str | None) -> Iterator[Entry]: ...

    def read(self, uri: str, version: str | None) -> bytes: ...

    def open_seekable(self, entry: Entry) -> AbstractContextManager[IO[bytes]]: ...

    def writing(self, uri: str) -> AbstractContextManager[IO[bytes]]: ...

    def write_many(self, files: Iterable[tuple[str, bytes]]) -> None: ...

    def move(self, source: str, destination: str) -> None: ...

    def delete(self, uris: Sequence[str]) -> None: ...


def changed_meanwhile(uri: str) -> str:
    return f"{uri} changed while it was being read. Run again once it is complete."
