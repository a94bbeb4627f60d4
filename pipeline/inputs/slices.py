"""Reading sources, each through the reader of its kind."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from pipeline.annotations.account import LabelAccount
from pipeline.annotations.named import NamedLabels
from pipeline.annotations.pairing import LabelOwners
from pipeline.core.errors import LookonceError
from pipeline.core.kinds import Kind
from pipeline.core.records import Sample
from pipeline.inputs.loose import LooseReader
from pipeline.inputs.reader import Reader, Slice
from pipeline.inputs.shards import ShardReader, slice_shard
from pipeline.inputs.sources import Input, Source, group_sources
from pipeline.inputs.video.frames import with_files
from pipeline.inputs.video.reader import VideoReader


def reader_for(kind: Kind) -> Reader:
    readers: dict[Kind, Reader] = {Kind.SHARD: ShardReader(), Kind.VIDEO: VideoReader()}
    return readers.get(kind, LooseReader())


def read_slices(
    sources: Sequence[Source],
    labels: NamedLabels | None,
    skip_parts: Container[int] = (),
    defer: bool = False,
    frames: Container[str] | None = None,
) -> Iterator[Slice]:
    """Slices whose samples hold files. A video's frames become JPEGs.

    With `frames`, only those frames and the ones that have labels get their `data`.
    """
    for piece in read_undecoded(sources, labels, skip_parts, defer):
        yield replace(piece, samples=list(with_files(piece.samples, frames)))


def read_undecoded(
    sources: Sequence[Source], labels: NamedLabels | None, skip_parts: Container[int], defer: bool
) -> Iterator[Slice]:
    """For labelling, which takes frames straight from their decoder.

    With `defer`, a shard that allows it gives the places of its images, not their bytes.
    """
    if defer and sources[0].kind is Kind.SHARD:
        return slice_shard(sources[0], labels, skip_parts, defer=True)
    return reader_for(sources[0].kind).slices(sources, labels, skip_parts)


def read_samples(
    sources: Sequence[Source],
    labels: NamedLabels | None,
    account: LabelAccount | None = None,
    frames: Container[str] | None = None,
) -> Iterator[Sample]:
    """Every sample of a group, for callers that must stop at the first fault."""
    for piece in read_slices(sources, labels, frames=frames):
        for failure in piece.failures.values():
            raise LookonceError(failure)
        if account:
            account.add(piece.account)
        yield from piece.samples


def read_input(found: Input) -> Iterator[Sample]:
    """Every sample of an input. Its account of labels is complete once they are read."""
    owners = LabelOwners()
    for sources in group_sources(found.sources):
        for sample in read_samples(sources, found.labels, found.account):
            if sample.label_id:
                owners.claim(sample.label_id, sample.image, sample.hash)
            yield sample
