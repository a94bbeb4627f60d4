"""Getting back the file behind a row of `images`."""

from contextlib import ExitStack

from pipeline import storage
from pipeline.core.digest import content_hash
from pipeline.inputs.shards import open_shard
from pipeline.storage.archives import Archive


class Originals(ExitStack):
    """Keeps the last shard open, so ask for images in the order of the tables."""

    _open: tuple[str, Archive] | None = None

    def read(self, row: dict) -> bytes | None:
        """The image's bytes, or None if it has vanished or changed since it was labelled."""
        source = row["source"]
        if self._open is None or self._open[0] != source:
            self.close()
            self._open = None
            if (entry := storage.stat(source)) is None:
                return None
            if source == row["image"]:
                return _if_unchanged(storage.read(source), row)
            self._open = source, self.enter_context(open_shard(entry))
        member = self._open[1].members.get(row["key"])
        return _if_unchanged(member.read(), row) if member else None


def _if_unchanged(data: bytes, row: dict) -> bytes | None:
    return data if content_hash(data) == row["content_hash"] else None
