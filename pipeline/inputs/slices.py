"""Reading a group of sources into slices: bounded runs of encoded images with their labels."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from pipeline.annotations.discovery import Label, read_label
from pipeline.annotations.named import NamedLabels
from pipeline.annotations.pairing import LabelOwners
from pipeline.annotations.splits import no_such_split
from pipeline.core.digest import content_hash, fingerprint
from pipeline.core.errors import LookonceError
from pipeline.core.kinds import Kind, kind_of
from pipeline.core.limits import MAX_IMAGE_BYTES, MIB
from pipeline.core.names import printable
from pipeline.core.pictures import looks_like_image
from pipeline.core.records import Sample
from pipeline.core.threads import threaded_map
from pipeline.inputs.shards import open_shard
from pipeline.inputs.sources import (
    CLUTTER_REMARK,
    SLICE_IMAGES,
    Input,
    Source,
    batched,
    group_sources,
    label_images,
    remark_on_other,
)
from pipeline.storage import name_of
from pipeline.storage.archives import Archive, Member
from pipeline.storage.listing import is_clutter


@dataclass
class Slice:
    sources: list[Source]
    samples: list[Sample]
    part: int = 0
    parts: int = 1
    remarks: Counter[str] = field(default_factory=Counter)
    failures: dict[str, str] = field(default_factory=dict)  # loose files that could not be read


def read_slices(
    sources: Sequence[Source], labels: NamedLabels | None, skip_parts: Container[int] = ()
) -> Iterator[Slice]:
    """A fault in a shard is raised. One in a loose file is recorded, and spares the others."""
    if sources[0].kind is Kind.SHARD:
        yield from _slice_shard(sources[0], labels, skip_parts)
    else:
        yield _read_loose(sources)


def read_samples(sources: Sequence[Source], labels: NamedLabels | None) -> Iterator[Sample]:
    """Every sample of a group, for callers that must stop at the first fault."""
    for piece in read_slices(sources, labels):
        for failure in piece.failures.values():
            raise LookonceError(failure)
        yield from piece.samples


def read_input(found: Input) -> Iterator[Sample]:
    owners = LabelOwners()
    for sources in group_sources(found.sources):
        for sample in read_samples(sources, found.labels):
            if sample.label_id:
                owners.claim(sample.label_id, sample.image, content_hash(sample.data))
            yield sample


def _read_loose(sources: Sequence[Source]) -> Slice:
    def read(source: Source) -> Sample | LookonceError | None:
        uri = printable(source.entry.uri)
        member = Member(source.entry.size, cache(Member.of(source.entry).read))
        try:
            if source.kind is Kind.UNNAMED and not _is_image(member):
                return None
            return _sample(uri, uri, name_of(uri), member, source.label)
        except LookonceError as error:
            return error

    piece = Slice([], [])
    for source, result in zip(sources, threaded_map(read, sources), strict=True):
        if isinstance(result, LookonceError):
            piece.failures[source.entry.uri] = str(result)
            continue
        piece.sources.append(source)
        if result:
            piece.samples.append(result)
    return piece


def _slice_shard(
    source: Source, named: NamedLabels | None, skip_parts: Container[int]
) -> Iterator[Slice]:
    uri = printable(source.entry.uri)
    with open_shard(source.entry) as archive:
        members, remarks = archive.members, archive.remarks
        images = {name: name for name in _image_names(archive)}
        labels = label_images(images, members, f"{uri}#", named, source.splits, remarks)
        if images and not labels:
            raise no_such_split(" or ".join(source.splits), uri)
        if not images:
            remarks["a shard holds no images"] += 1
        runs = list(batched(((name, members[name].size) for name in labels), SLICE_IMAGES)) or [[]]

        def read(name: str) -> Sample:
            found = labels[name]
            sample = _sample(
                f"{uri}#{name}", uri, name, members[name], found.label if found else None
            )
            if named and found:
                label_id = fingerprint(named.version, found.origin, found.targets)
                return replace(sample, label_id=label_id)
            return sample

        for part, names in enumerate(runs):
            if part not in skip_parts:
                samples = list(map(read, names))
                yield Slice([source], samples, part, len(runs), Counter() if part else remarks)


def _image_names(archive: Archive) -> Iterator[str]:
    for name, member in list(archive.members.items()):
        kind = kind_of(name)
        if archive.all_images:
            yield name
        elif is_clutter(name):
            archive.remarks[CLUTTER_REMARK] += 1
            del archive.members[name]
        elif kind is Kind.IMAGE or (kind is Kind.UNNAMED and _is_image(member)):
            yield name
        elif kind is not Kind.UNNAMED:
            archive.remarks.update(remark_on_other(name))


def _is_image(member: Member) -> bool:
    return member.size <= MAX_IMAGE_BYTES and looks_like_image(member.read()[:12])


def _sample(image: str, source: str, key: str, member: Member, label: Label | None) -> Sample:
    if member.size > MAX_IMAGE_BYTES:
        fault = f"the file is larger than {MAX_IMAGE_BYTES // MIB} MiB"
        return Sample(image, source, key, b"", fault=fault)
    return Sample(image, source, key, member.read(), read_label(label))
