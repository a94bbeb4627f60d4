"""What an input consists of, and how its sources are grouped into units of work."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from pipeline.annotations.account import LabelAccount
from pipeline.annotations.candidates import Label
from pipeline.annotations.named import LABEL_SUFFIXES, NamedLabels
from pipeline.core.errors import NothingFoundError, UsageError
from pipeline.core.kinds import Kind, suffix_of
from pipeline.core.limits import MIB
from pipeline.inputs.labels import describe_account
from pipeline.inputs.manifests.files import Manifest
from pipeline.storage import Entry
from pipeline.storage.files import PathLike

# These fix where units begin and end. Stored markers count on them for unfinished shards.
UNIT_BYTES = 64 * MIB
SLICE_IMAGES = 1024
GROUP_FILES = 256

DEFAULT_FPS, MAX_FPS = 1.0, 1_000_000

CLUTTER_REMARK = "a hidden or system file was skipped"
MASK_REMARK = "a segmentation mask of the VOC kit was skipped"

Item = TypeVar("Item")


class Source(NamedTuple):
    """One file of the input: a shard, a video or a loose image."""

    entry: Entry
    kind: Kind
    labels_version: str = ""  # changes when labels kept outside this file do
    label: Label | None = None  # a loose image's
    splits: tuple[str, ...] = ()  # which of a shard's own lists to take; none means all of it
    label_id: str | None = None  # which of the labels named by --labels a loose image took
    real_name: str = ""  # set if its folder was reached through a link
    fps: float = 0  # how many of a video's frames to take each second
    url: str = ""  # where to fetch it. Unlike its name, this may hold a signature

    @property
    def version(self) -> str:
        """Changes when the images that it gives do."""
        return f"{self.entry.version}@{self.fps!r}" if self.fps else self.entry.version

    @property
    def name(self) -> str:
        """What tables call it: its real folder and its own name, even if it is itself a link."""
        return self.real_name or self.entry.uri

    @property
    def identity(self) -> str:
        """The file that it leads to, which is the same by every path."""
        return self.entry.target or self.name


@dataclass(frozen=True)
class Input:
    root: str
    sources: list[Source]
    labels: NamedLabels | None = None
    remarks: Counter[str] = field(default_factory=Counter)
    only: frozenset[str] | None = None  # if set, `detect` passes over every other image
    account: LabelAccount = field(default_factory=LabelAccount)  # add each slice's to it
    manifests: Sequence[Manifest] = ()
    unreachable: dict[str, str] = field(default_factory=dict)  # files that they name, with why

    def describe_labels(self) -> list[str]:
        """Sentences on how many labels were found, and what became of them, if any were."""
        shards = sum(source.kind.has_parts for source in self.sources)
        return describe_account(self.account, self.labels, shards)


def check_fps(fps: float) -> None:
    if not 0 < fps <= MAX_FPS:
        raise UsageError(f"--fps is {fps:g}. It must be above 0, and at most {MAX_FPS:,}.")


def no_images(path: PathLike) -> NothingFoundError:
    return NothingFoundError(
        f"{path} holds no images. Give image files, videos, shards, or a manifest."
    )


def remark_on_other(path: str) -> list[str]:
    suffix = suffix_of(path)
    return [] if suffix in LABEL_SUFFIXES else [f"a .{suffix} file was skipped"]


def batched(sized: Iterable[tuple[Item, int]], most: int) -> Iterator[list[Item]]:
    """Runs of at most `most` items and `UNIT_BYTES`, or of one item if that is larger."""
    batch: list[Item] = []
    held = 0
    for item, size in sized:
        if batch and (len(batch) == most or held + size > UNIT_BYTES):
            yield batch
            batch, held = [], 0
        batch.append(item)
        held += size
    if batch:
        yield batch


def group_sources(sources: Iterable[Source]) -> Iterator[tuple[Source, ...]]:
    """What one worker reads at a time: a shard, a video, or a run of loose images."""
    loose = []
    for source in sources:
        if source.kind.has_parts:
            yield (source,)
        else:
            loose.append((source, source.entry.size))
    yield from map(tuple, batched(loose, GROUP_FILES))
