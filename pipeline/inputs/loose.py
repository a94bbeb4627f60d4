"""The reader of loose images: files, and the URLs of a manifest."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial

from pipeline import storage
from pipeline.annotations.account import LabelAccount
from pipeline.annotations.named import NamedLabels
from pipeline.core.errors import ImageError, LookonceError, StorageError
from pipeline.core.kinds import Kind
from pipeline.core.names import printable
from pipeline.core.records import Sample
from pipeline.core.threads import IO_THREADS, threaded_map
from pipeline.inputs.reader import Slice, is_image, sample_of
from pipeline.inputs.sources import Source
from pipeline.storage import Entry, name_of
from pipeline.storage.archives import Member

_URL_THREADS = 32


class LooseReader:
    """A file that cannot be read is recorded in its slice, and spares the others."""

    def slices(
        self, sources: Sequence[Source], labels: NamedLabels | None, skip_parts: Container[int]
    ) -> Iterator[Slice]:
        yield _read_loose(sources)

    @contextmanager
    def originals(self, entry: Entry) -> Iterator[Callable[[str], bytes | None]]:
        yield lambda _key: storage.read(entry.uri)


def download(url: str, name: str) -> bytes:
    from pipeline.storage import web

    return web.download(url, name)


def _read_loose(sources: Sequence[Source]) -> Slice:
    def read(job: tuple[Source, LabelAccount]) -> Sample | LookonceError | None:
        source, account = job
        if source.entry.fault:
            return StorageError(source.entry.fault)
        uri = printable(source.name)
        fetch = partial(download, source.url, uri) if source.url else Member.of(source.entry).read
        member = Member(source.entry.size, cache(fetch))
        try:
            if source.kind is Kind.UNNAMED and not is_image(member):
                return None
            sample = sample_of(uri, uri, name_of(uri), member, source.label, account)
            return replace(sample, label_id=source.label_id)
        except ImageError as error:
            return Sample(uri, uri, name_of(uri), b"", fault=str(error))
        except LookonceError as error:
            return error

    piece = Slice([], [])
    threads = _URL_THREADS if sources[0].url else IO_THREADS
    jobs = [(source, LabelAccount()) for source in sources]  # threads cannot share an account
    for (source, account), result in zip(jobs, threaded_map(read, jobs, threads), strict=True):
        if account.notes:
            piece.account.add(account)
        if isinstance(result, LookonceError):
            piece.failures[source.entry.uri] = str(result)
            continue
        piece.sources.append(source)
        if result:
            piece.samples.append(result)
    return piece
