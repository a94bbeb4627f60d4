"""The reader of tar, zip and Parquet shards."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from pipeline.annotations.account import LabelAccount
from pipeline.annotations.candidates import Candidate
from pipeline.annotations.named import NamedLabels
from pipeline.annotations.paths import is_segmentation_mask
from pipeline.annotations.splits import images_in_splits, no_such_split
from pipeline.core.kinds import Kind, as_path, kind_of, suffix_of
from pipeline.core.names import printable
from pipeline.core.records import Sample
from pipeline.inputs.labels import labels_among, named_labels_of
from pipeline.inputs.parquet import ParquetShard, missing_if_null, open_parquet
from pipeline.inputs.parquet_labels import labels_in_parquet
from pipeline.inputs.reader import Slice, is_image, sample_of
from pipeline.inputs.sources import (
    CLUTTER_REMARK,
    MASK_REMARK,
    SLICE_IMAGES,
    Source,
    batched,
    remark_on_other,
)
from pipeline.storage import Entry
from pipeline.storage.archives import Archive, open_archive
from pipeline.storage.listing import is_clutter


class ShardReader:
    """A fault anywhere in a shard is raised."""

    def slices(
        self, sources: Sequence[Source], labels: NamedLabels | None, skip_parts: Container[int]
    ) -> Iterator[Slice]:
        [source] = sources
        return slice_shard(source, labels, skip_parts)

    @contextmanager
    def originals(self, entry: Entry) -> Iterator[Callable[[str], bytes | None]]:
        with open_shard(entry) as archive:
            yield lambda key: member.read() if (member := archive.find(key)) else None


def open_shard(entry: Entry) -> AbstractContextManager[Archive]:
    return open_parquet(entry) if suffix_of(entry.uri) == "parquet" else open_archive(entry)


def slice_shard(
    source: Source, named: NamedLabels | None, skip_parts: Container[int], defer: bool = False
) -> Iterator[Slice]:
    uri = printable(source.name)
    with open_shard(source.entry) as archive:
        members, remarks = archive.members, archive.remarks
        images = {name: name for name in _image_names(archive)}
        account = LabelAccount(shards=1)
        paired = _labels_of(images, archive, uri, named, account)
        chosen = images_in_splits(source.splits, images, members, f"{uri}#", paired)
        labels = {name: paired.get(name) for name in images if name in chosen}
        if images and not labels:
            raise no_such_split(" or ".join(source.splits), uri)
        if not images:
            remarks["a shard holds no images"] += 1
        runs = list(batched(((name, members[name].size) for name in labels), SLICE_IMAGES)) or [[]]
        defer = defer and archive.addressable

        def read(name: str) -> Sample:
            found = labels[name]
            member = members[name]._replace(read=bytes) if defer else members[name]
            label = found.label if found else None
            sample = sample_of(f"{uri}#{name}", uri, name, member, label, account)
            if isinstance(archive, ParquetShard) and not defer:
                sample = missing_if_null(sample)
            if named and found:
                return replace(sample, label_id=named.index.id_of(found))
            return sample

        for part, names in enumerate(runs):
            if part not in skip_parts:
                samples = list(map(read, names))
                places = [(members[name].place, members[name].size) for name in names if defer]
                noted = Counter() if part else remarks
                yield Slice(
                    [source], samples, part, len(runs), noted, places=places, account=account
                )
                account = LabelAccount()


def _labels_of(
    images: dict[str, str],
    archive: Archive,
    uri: str,
    named: NamedLabels | None,
    account: LabelAccount,
) -> dict[str, Candidate]:
    if named:
        top = as_path(f"{uri}#")
        found = named_labels_of({top + name: name for name in images}, named, account)
        return {path.removeprefix(top): candidate for path, candidate in found.items()}
    if isinstance(archive, ParquetShard):
        return labels_in_parquet(archive.table, list(images), uri, account)
    return labels_among(images, archive.members, f"{uri}#", account)


def _image_names(archive: Archive) -> Iterator[str]:
    for name, member in list(archive.members.items()):
        kind = kind_of(name)
        if archive.all_images:
            yield name
        elif is_clutter(name):
            archive.remarks[CLUTTER_REMARK] += 1
            del archive.members[name]
        elif is_segmentation_mask(name):
            archive.remarks[MASK_REMARK] += 1
        elif kind is Kind.IMAGE or (kind is Kind.UNNAMED and is_image(member)):
            yield name
        elif kind is not Kind.UNNAMED:
            archive.remarks.update(remark_on_other(name))
