"""The reader of loose image files."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

from pipeline import storage
from pipeline.annotations.account import LabelAccount
from pipeline.annotations.named import NamedLabels
from pipeline.core.errors import LookonceError, StorageError
from pipeline.core.kinds import Kind
from pipeline.core.names import printable
from pipeline.core.records import Sample
from pipeline.core.threads import threaded_map
from pipeline.inputs.reader import Slice, is_image, sample_of
from pipeline.inputs.sources import Source
from pipeline.storage import Entry, name_of
from pipeline.storage.archives import Member


class LooseReader:
    """A file that cannot be read is recorded in its slice, and spares the others."""

    def slices(
        self, sources: Sequence[Source], labels: NamedLabels | None, skip_parts: Container[int]
    ) -> Iterator[Slice]:
        yield _read_loose(sources)

    @contextmanager
    def originals(self, entry: Entry) -> Iterator[Callable[[str], bytes | None]]:
        yield lambda _key: storage.read(entry.uri)


def _read_loose(sources: Sequence[Source]) -> Slice:
    def read(job: tuple[Source, LabelAccount]) -> Sample | LookonceError | None:
        source, account = job
        if source.entry.fault:
            return StorageError(source.entry.fault)
        uri = printable(source.name)
        member = Member(source.entry.size, cache(Member.of(source.entry).read))
        try:
            if source.kind is Kind.UNNAMED and not is_image(member):
                return None
            sample = sample_of(uri, uri, name_of(uri), member, source.label, account)
            return replace(sample, label_id=source.label_id)
        except LookonceError as error:
            return error

    piece = Slice([], [])
    jobs = [(source, LabelAccount()) for source in sources]  # threads cannot share an account
    for (source, account), result in zip(jobs, threaded_map(read, jobs), strict=True):
        if account.notes:
            piece.account.add(account)
        if isinstance(result, LookonceError):
            piece.failures[source.entry.uri] = str(result)
            continue
        piece.sources.append(source)
        if result:
            piece.samples.append(result)
    return piece
