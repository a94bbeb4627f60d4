"""What one INPUT holds, sorted into shards, videos and loose images."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from pipeline.annotations.paths import is_segmentation_mask
from pipeline.core.kinds import Kind, kind_of, suffix_of
from pipeline.inputs.manifests.files import Listed, list_manifest
from pipeline.inputs.manifests.formats import is_manifest
from pipeline.inputs.packs import refuse_unfinished_pack
from pipeline.inputs.sources import (
    CLUTTER_REMARK,
    MASK_REMARK,
    Source,
    remark_on_other,
)
from pipeline.inputs.yaml_input import list_data_set
from pipeline.storage import Entry
from pipeline.storage.files import PathLike, real_folder
from pipeline.storage.listing import Listing, is_clutter, list_input


class Contents(NamedTuple):
    """One INPUT, before its labels are looked for."""

    path: PathLike
    listing: Listing
    shards: list[Source]
    videos: list[Source]
    loose: list[Source]
    splits: list[str]  # none means all of it
    data_yaml: Entry | None
    manifest: Listed | None = None


def contents_of(
    path: PathLike,
    split: str | None,
    exclude: Sequence[str],
    skip: str | None,
    image_column: str | None,
    remarks: Counter[str],
) -> Contents:
    listing, data_yaml = list_input(path, skip=skip, exclude=exclude), None
    splits: list[str] = []
    if listing.is_file and listing.chosen and suffix_of(listing.chosen[0].uri) in ("yaml", "yml"):
        data_yaml = listing.chosen[0]
        listing, splits = list_data_set(data_yaml, skip, exclude)
    manifest = None
    if listing.is_file and listing.chosen and is_manifest(listing.chosen[0], image_column):
        manifest = list_manifest(listing.chosen[0], image_column, exclude)
        listing = manifest.listing
    refuse_unfinished_pack(listing)
    sources = list(_sources_named(manifest, remarks) if manifest else _sources_in(listing, remarks))
    shards = [source for source in sources if source.kind is Kind.SHARD and not data_yaml]
    videos = [source for source in sources if source.kind is Kind.VIDEO and not data_yaml]
    loose = [source for source in sources if not source.kind.has_parts]
    return Contents(
        path, listing, shards, videos, loose, [split] if split else splits, data_yaml, manifest
    )


def _sources_in(listing: Listing, remarks: Counter[str]) -> Iterator[Source]:
    real = cache(real_folder)
    for entry in listing.chosen:
        kind = Kind.UNNAMED if entry.fault else kind_of(entry.uri)
        if listing.is_file and kind is Kind.OTHER:
            kind = Kind.UNNAMED
        if not listing.is_file and is_clutter(listing.relative(entry.uri)):
            remarks[CLUTTER_REMARK] += 1
        elif is_segmentation_mask(listing.relative(entry.uri)):
            remarks[MASK_REMARK] += 1
        elif kind is Kind.OTHER:
            remarks.update(remark_on_other(entry.uri))
        else:
            folder, _, name = entry.uri.rpartition("/")
            linked = real(folder) != folder
            yield Source(entry, kind, real_name=f"{real(folder)}/{name}" if linked else "")


def _sources_named(listed: Listed, remarks: Counter[str]) -> Iterator[Source]:
    """A manifest's word is taken for it that a file is an image, whatever it is called."""
    remarks["a row of a manifest names no file"] += listed.manifest.files.null_count
    remarks["a file that a manifest names could not be found"] += len(listed.unreachable)
    remarks += Counter()  # which drops the zeros
    for entry in listed.listing.chosen:
        kind = kind_of(entry.uri)
        yield Source(entry, kind if kind.has_parts else Kind.IMAGE)
    yield from (Source(entry, Kind.IMAGE, url=url) for entry, url in listed.urls.items())
