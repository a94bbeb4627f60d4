"""What every object store does in the same way."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from io import BufferedReader, BytesIO
from typing import IO

from pipeline.core.errors import StorageError
from pipeline.core.limits import MIB
from pipeline.core.threads import threaded_map
from pipeline.storage.ranged import RangedFile
from pipeline.storage.store import Entry, Store


class RemoteStore(Store):
    #: An object up to this size is held in memory, and travels in one request.
    IN_MEMORY_BYTES = 64 * MIB

    @abstractmethod
    def fetch(self, entry: Entry, file: IO[bytes], start: int, end: int) -> None:
        """Write that range of the object to `file`, at its current position."""

    @contextmanager
    def open_seekable(self, entry: Entry) -> Iterator[IO[bytes]]:
        if entry.size <= self.IN_MEMORY_BYTES:
            yield BytesIO(self.read(entry.uri, entry.version))
            return
        try:
            with self.open_in_part(entry) as file:
                yield file
        except OSError as error:
            message = f"Cannot read {entry.uri}: {error}. Check the space in TMPDIR."
            raise StorageError(message) from error

    def open_in_part(self, entry: Entry) -> AbstractContextManager[IO[bytes]]:
        return BufferedReader(RangedFile(entry.size, partial(self.fetch, entry)))

    def write(self, uri: str, data: bytes) -> None:
        with self.writing(uri) as file:
            file.write(data)

    def write_many(self, files: Iterable[tuple[str, bytes]]) -> None:
        for _ in threaded_map(lambda named: self.write(*named), files):
            pass
