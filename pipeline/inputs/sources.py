"""What an INPUT consists of, worked out from its listing: shards, loose images and their labels."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from pipeline.annotations.discovery import Candidate, Discovery, Label
from pipeline.annotations.named import LABEL_SUFFIXES, NamedLabels, read_named_labels
from pipeline.annotations.pairing import LabelIndex
from pipeline.annotations.paths import names_split
from pipeline.annotations.splits import images_in_split, no_such_split
from pipeline.annotations.surroundings import labels_around
from pipeline.core.errors import NothingFoundError
from pipeline.core.kinds import Kind, as_path, kind_of, suffix_of
from pipeline.core.limits import MIB
from pipeline.storage import Entry, name_of
from pipeline.storage.archives import Member
from pipeline.storage.files import PathLike
from pipeline.storage.listing import Listing, is_clutter, list_input

# These fix where units begin and end. Stored markers count on them for unfinished shards.
UNIT_BYTES = 64 * MIB
SLICE_IMAGES = 1024
GROUP_FILES = 256

CLUTTER_REMARK = "a hidden or system file was skipped"
_QUIET_SUFFIXES = (*LABEL_SUFFIXES, "md", "csv")

Item = TypeVar("Item")


class Source(NamedTuple):
    """One file of the input: a shard or a loose image."""

    entry: Entry
    kind: Kind
    labels_version: str = ""  # changes when labels kept outside this file do
    label: Label | None = None  # a loose image's
    splits: tuple[str, ...] = ()  # which of a shard's own lists to take; none means all of it


@dataclass(frozen=True)
class Input:
    root: str
    sources: list[Source]
    labels: NamedLabels | None = None
    remarks: Counter[str] = field(default_factory=Counter)


def find_input(
    path: PathLike,
    *,
    labels: PathLike | None = None,
    split: str | None = None,
    exclude: Sequence[str] = (),
    skip: str | None = None,
) -> Input:
    listing = list_input(path, skip=skip, exclude=exclude)
    named = read_named_labels(labels, skip) if labels else None
    remarks: Counter[str] = Counter()
    shards, loose = [], []
    for entry in listing.chosen:
        kind = kind_of(entry.uri)
        if listing.is_file and kind is not Kind.SHARD:
            kind = Kind.IMAGE if kind is Kind.IMAGE else Kind.UNNAMED
        elif not listing.is_file and is_clutter(listing.relative(entry.uri)):
            remarks[CLUTTER_REMARK] += 1
            continue
        if kind is Kind.SHARD:
            shards.append(Source(entry, kind, named.version if named else ""))
        elif kind is not Kind.OTHER:
            loose.append(Source(entry, kind))
        else:
            remarks.update(remark_on_other(entry.uri))

    if loose:
        loose = _with_labels(loose, listing, named, split, remarks)
    if split:
        called_so = [s for s in shards if names_split(listing.relative(s.entry.uri), split)]
        shards = called_so or [s._replace(splits=(split,)) for s in shards if not loose]
        if not shards and not loose:
            raise no_such_split(split, str(path))
    if not shards and not loose:
        raise no_images(path)
    return Input(listing.root, shards + loose, named, remarks)


def no_images(path: PathLike) -> NothingFoundError:
    return NothingFoundError(
        f"{path} holds no images. Give image files, or tar, zip or Parquet shards of them."
    )


def remark_on_other(path: str) -> list[str]:
    suffix = suffix_of(path)
    return [] if suffix in _QUIET_SUFFIXES else [f"a .{suffix} file was skipped"]


def label_images(
    images: Mapping[str, str],
    files: Mapping[str, Member],
    prefix: str,
    named: NamedLabels | None,
    splits: Sequence[str],
    remarks: Counter[str],
) -> dict[str, Candidate | None]:
    """The images in `splits`, each with its label. `images` maps paths to their short forms."""
    if named:
        index = named.index
        full = {as_path(prefix) + path: path for path in images}
        pairs = index.pair({whole: images[path] for whole, path in full.items()})
        paired = {full[whole]: index.candidates[i] for whole, i in pairs.items()}
    else:
        found = Discovery(files, prefix)
        index = LabelIndex(found.candidates, prefix, elsewhere=False)
        paired = {path: index.candidates[i] for path, i in index.pair(images).items()}
        remarks.update(found.remarks)
    chosen = set().union(*(images_in_split(s, images, files, prefix, paired) for s in splits))
    return {path: paired.get(path) for path in images if not splits or path in chosen}


def _with_labels(
    loose: list[Source],
    listing: Listing,
    named: NamedLabels | None,
    split: str | None,
    remarks: Counter[str],
) -> list[Source]:
    nearby = [e for e in listing.nearby if not is_clutter(listing.relative(e.uri))]
    nearby += [e for e in labels_around(listing) if not is_clutter(name_of(e.uri))]
    files = {entry.uri: Member.of(entry) for entry in nearby}
    images = {source.entry.uri: listing.relative(source.entry.uri) for source in loose}
    labels = label_images(images, files, "", named, [split] if split else [], remarks)
    by_uri = {source.entry.uri: source for source in loose}
    return [
        by_uri[uri]._replace(label=found.label, labels_version=found.label.version)
        if found
        else by_uri[uri]
        for uri, found in labels.items()
    ]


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
    """What one worker reads at a time: a shard, or a run of loose images."""
    loose = []
    for source in sources:
        if source.kind is Kind.SHARD:
            yield (source,)
        else:
            loose.append((source, source.entry.size))
    yield from map(tuple, batched(loose, GROUP_FILES))
