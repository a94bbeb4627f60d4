"""Opening a shard of any format."""

from contextlib import AbstractContextManager

from pipeline.core.kinds import suffix_of
from pipeline.inputs.parquet import open_parquet
from pipeline.storage import Entry
from pipeline.storage.archives import Archive, open_archive


def open_shard(entry: Entry) -> AbstractContextManager[Archive]:
    return open_parquet(entry) if suffix_of(entry.uri) == "parquet" else open_archive(entry)
