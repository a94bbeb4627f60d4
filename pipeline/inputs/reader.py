"""What a reader of one kind of input must do, and the slices that it gives."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from pipeline.annotations.account import LabelAccount
from pipeline.annotations.candidates import Label, read_label
from pipeline.annotations.named import NamedLabels
from pipeline.core.limits import MAX_IMAGE_BYTES, MIB
from pipeline.core.pictures import looks_like_image
from pipeline.core.records import Sample
from pipeline.inputs.sources import Source
from pipeline.storage import Entry
from pipeline.storage.archives import Member


@dataclass
class Slice:
    """A bounded run of encoded images with their labels: one unit of work."""

    sources: list[Source]
    samples: list[Sample]
    part: int = 0
    parts: int = 1
    remarks: Counter[str] = field(default_factory=Counter)
    failures: dict[str, str] = field(default_factory=dict)  # loose files that could not be read
    #: Each sample's place and size in its shard, while `ranges.fetched` has yet to read its bytes.
    places: list[tuple[Any, int]] = field(default_factory=list)
    account: LabelAccount = field(default_factory=LabelAccount)


class Reader(Protocol):
    """Every command that looks at images reads them through one of these."""

    def slices(
        self, sources: Sequence[Source], labels: NamedLabels | None, skip_parts: Container[int]
    ) -> Iterator[Slice]:
        """Read one group of sources. A source is always cut in the same places."""

    def originals(self, entry: Entry) -> AbstractContextManager[Callable[[str], bytes | None]]:
        """A function from an image's `key` to its bytes, or to None if the source lacks it."""


def is_image(member: Member) -> bool:
    return member.size <= MAX_IMAGE_BYTES and looks_like_image(member.read()[:12])


def sample_of(
    image: str, source: str, key: str, member: Member, label: Label | None, account: LabelAccount
) -> Sample:
    if member.size > MAX_IMAGE_BYTES:
        fault = f"the file is larger than {MAX_IMAGE_BYTES // MIB} MiB"
        return Sample(image, source, key, b"", fault=fault)
    return Sample(image, source, key, member.read(), read_label(label, account))
