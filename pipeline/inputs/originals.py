"""Getting back the file behind a row of `images`."""

import re
from collections.abc import Callable
from contextlib import ExitStack, suppress

from pipeline import storage
from pipeline.core.digest import content_hash
from pipeline.core.errors import LookonceError
from pipeline.core.kinds import Kind, kind_of
from pipeline.core.provenance import copied_from
from pipeline.inputs.loose import download
from pipeline.inputs.slices import reader_for
from pipeline.storage import Entry
from pipeline.storage.addresses import is_url


class Originals(ExitStack):
    """Keeps the last source open, so ask for images in the order of the tables."""

    _open: tuple[str, Callable[[str], bytes | None]] | None = None

    def read(self, row: dict) -> bytes | None:
        """The image's bytes, or None if it has vanished or changed since it was labelled."""
        source = row["source"]
        if is_url(source):
            return _downloaded_again(source, row["content_hash"])
        if self._open is None or self._open[0] != source:
            self.close()
            self._open = None
            if not (entry := storage.stat(source) or _stat_escaped(source)):
                return None
            reader = reader_for(kind_of(source))
            self._open = source, self.enter_context(reader.originals(entry))
        data = self._open[1](row["key"])
        hash_of = copied_from if kind_of(source) is Kind.VIDEO else content_hash
        return data if data is not None and hash_of(data) == row["content_hash"] else None


def _downloaded_again(url: str, hash: str) -> bytes | None:
    """Tables keep no signature, so an image that needed one cannot be had again."""
    with suppress(LookonceError):
        if content_hash(data := download(url, url)) == hash:
            return data
    return None


def _stat_escaped(name: str) -> Entry | None:
    """Find a local file whose name is not UTF-8, by undoing `printable`."""
    path = re.sub(r"\\x([89a-f][0-9a-f])", lambda byte: chr(0xDC00 + int(byte[1], 16)), name)
    return None if path == name or storage.is_remote(name) else storage.stat(path)
