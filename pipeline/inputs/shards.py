"""The reader of tar, zip and Parquet shards."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from pipeline.annotations.named import NamedLabels
from pipeline.annotations.splits import no_such_split
from pipeline.core.kinds import Kind, kind_of, suffix_of
from pipeline.core.names import printable
from pipeline.core.records import Sample
from pipeline.inputs.parquet import open_parquet
from pipeline.inputs.reader import Slice, is_image, sample_of
from pipeline.inputs.sources import (
    CLUTTER_REMARK,
    SLICE_IMAGES,
    Source,
    batched,
    label_images,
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
            yield lambda key: archive.members[key].read() if key in archive.members else None


def open_shard(entry: Entry) -> AbstractContextManager[Archive]:
    return open_parquet(entry) if suffix_of(entry.uri) == "parquet" else open_archive(entry)


def slice_shard(
    source: Source, named: NamedLabels | None, skip_parts: Container[int], defer: bool = False
) -> Iterator[Slice]:
    uri = printable(source.name)
    with open_shard(source.entry) as archive:
        members, remarks = archive.members, archive.remarks
        images = {name: name for name in _image_names(archive)}
        labels = label_images(images, members, f"{uri}#", named, source.splits, remarks)
        if images and not labels:
            raise no_such_split(" or ".join(source.splits), uri)
        if not images:
            remarks["a shard holds no images"] += 1
        runs = list(batched(((name, members[name].size) for name in labels), SLICE_IMAGES)) or [[]]
        defer = defer and archive.addressable

        def read(name: str) -> Sample:
            found = labels[name]
            member = members[name]._replace(read=bytes) if defer else members[name]
            sample = sample_of(f"{uri}#{name}", uri, name, member, found.label if found else None)
            if named and found:
                return replace(sample, label_id=named.index.id_of(found))
            return sample

        for part, names in enumerate(runs):
            if part not in skip_parts:
                samples = list(map(read, names))
                places = [(members[name].place, members[name].size) for name in names if defer]
                noted = Counter() if part else remarks
                yield Slice([source], samples, part, len(runs), noted, places=places)


def _image_names(archive: Archive) -> Iterator[str]:
    for name, member in list(archive.members.items()):
        kind = kind_of(name)
        if archive.all_images:
            yield name
        elif is_clutter(name):
            archive.remarks[CLUTTER_REMARK] += 1
            del archive.members[name]
        elif kind is Kind.IMAGE or (kind is Kind.UNNAMED and is_image(member)):
            yield name
        elif kind is not Kind.UNNAMED:
            archive.remarks.update(remark_on_other(name))
