"""Reading sources, each through the reader of its kind."""

from collections.abc import Container, Iterator, Sequence

from pipeline.annotations.account import LabelAccount
from pipeline.annotations.named import NamedLabels
from pipeline.annotations.pairing import LabelOwners
from pipeline.core.digest import content_hash
from pipeline.core.errors import LookonceError
from pipeline.core.kinds import Kind
from pipeline.core.records import Sample
from pipeline.inputs.loose import LooseReader
from pipeline.inputs.reader import Reader, Slice
from pipeline.inputs.shards import ShardReader, slice_shard
from pipeline.inputs.sources import Input, Source, group_sources


def reader_for(kind: Kind) -> Reader:
    return ShardReader() if kind is Kind.SHARD else LooseReader()


def read_slices(
    sources: Sequence[Source],
    labels: NamedLabels | None,
    skip_parts: Container[int] = (),
    defer: bool = False,
) -> Iterator[Slice]:
    """With `defer`, a shard that allows it gives the places of its images, not their bytes."""
    if defer and sources[0].kind is Kind.SHARD:
        return slice_shard(sources[0], labels, skip_parts, defer=True)
    return reader_for(sources[0].kind).slices(sources, labels, skip_parts)


def read_samples(
    sources: Sequence[Source], labels: NamedLabels | None, account: LabelAccount | None = None
) -> Iterator[Sample]:
    """Every sample of a group, for callers that must stop at the first fault."""
    for piece in read_slices(sources, labels):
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
                owners.claim(sample.label_id, sample.image, content_hash(sample.data))
            yield sample
