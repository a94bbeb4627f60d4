"""A large remote object as a seekable file, of which only the parts that are read are fetched."""

import io
import os
import tempfile
from collections.abc import Callable
from typing import IO, Any

from pipeline.core.limits import MIB

BLOCK_BYTES = MIB
_MOST_BLOCKS_AHEAD = 16


class RangedFile(io.RawIOBase):
    """Blocks are kept in a sparse temporary file, so none is fetched twice.

    `fetch(file, start, end)` writes that range of the object to `file`, at its current position.
    """

    def __init__(self, size: int, fetch: Callable[[IO[bytes], int, int], None]) -> None:
        self._size, self._fetch, self._position = size, fetch, 0
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        self._held = bytearray(-(-size // BLOCK_BYTES))
        self._ahead, self._next_block = 1, -1

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise ValueError(f"an offset of {position:,} is before its start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        """Reads to the end of a block at most."""
        if self._position >= self._size:
            return 0
        block, offset = divmod(self._position, BLOCK_BYTES)
        if not self._held[block]:
            self._fetch_from(block)
        self._copy.seek(self._position)
        count = self._copy.readinto(memoryview(buffer)[: BLOCK_BYTES - offset])
        self._position += count
        return count

    def close(self) -> None:
        self._copy.close()
        super().close()

    def _fetch_from(self, first: int) -> None:
        """Requests grow while reading moves forward, so a scan is not held up by their latency."""
        onwards = 0 <= first - self._next_block <= self._ahead
        self._ahead = min(2 * self._ahead, _MOST_BLOCKS_AHEAD) if onwards else 1
        wanted = self._held[first : first + self._ahead]
        count = wanted.find(1) if any(wanted) else len(wanted)
        self._copy.seek(start := first * BLOCK_BYTES)
        self._fetch(self._copy, start, min(start + count * BLOCK_BYTES, self._size))
        self._held[first : first + count] = b"\1" * count
        self._next_block = first + count
