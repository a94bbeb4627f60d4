"""Telling the folder of an unfinished `pack`, whose shards hold only part of a data set."""

from pipeline import storage
from pipeline.core.errors import UsageError
from pipeline.storage.listing import Listing

#: Lies beside the shards from before the first is written until after the last.
UNFINISHED_PACK = "UNFINISHED-PACK.json"


def refuse_unfinished_pack(listing: Listing) -> None:
    """Refuse an input that takes any shard of an unfinished pack, directly or through a link."""
    ending = f"/{UNFINISHED_PACK}"
    marked = {e.uri.removesuffix(ending) for e in listing.nearby if e.uri.endswith(ending)}
    linked = {storage.parent_of(e.target) for e in listing.chosen if e.target.endswith(".tar")}
    marked |= {folder for folder in linked if storage.stat(folder + ending)}
    for entry in listing.chosen if marked else ():
        if (folder := storage.parent_of(entry.target or entry.uri)) in marked:
            raise UsageError(
                f"{folder} is an unfinished pack, and holds only part of its images. "
                "Run the same `lookonce pack` again to finish it."
            )
