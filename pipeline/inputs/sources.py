"""What an INPUT consists of, worked out from its listing: shards, loose images and their labels."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple, TypeVar

from pipeline.annotations.discovery import Candidate, Discovery, Label
from pipeline.annotations.named import LABEL_SUFFIXES, NamedLabels, read_named_labels
from pipeline.annotations.pairing import LabelIndex
from pipeline.annotations.paths import names_split
from pipeline.annotations.splits import images_in_split, no_such_split
from pipeline.annotations.surroundings import labels_around
from pipeline.core.errors import LookonceError, NothingFoundError
from pipeline.core.kinds import Kind, as_path, kind_of, suffix_of
from pipeline.core.limits import MIB
from pipeline.storage import Entry, name_of
from pipeline.storage.archives import Member
from pipeline.storage.files import PathLike, real_folder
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
    label_id: str | None = None  # which of the labels named by --labels a loose image took
    real_name: str = ""  # set if its folder was reached through a link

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


def find_input(
    path: PathLike,
    *,
    labels: PathLike | None = None,
    split: str | None = None,
    exclude: Sequence[str] = (),
    skip: str | None = None,
) -> Input:
    return find_inputs([path], labels=labels, split=split, exclude=exclude, skip=skip)


def find_inputs(
    paths: Sequence[PathLike],
    *,
    labels: PathLike | None = None,
    split: str | None = None,
    exclude: Sequence[str] = (),
    skip: str | None = None,
    on_error: Callable[[PathLike, LookonceError], None] | None = None,
) -> Input:
    """Several INPUTs as one. A path that fails goes to `on_error`, which spares the others."""

    @contextmanager
    def sparing_the_others(path: PathLike) -> Iterator[None]:
        try:
            yield
        except LookonceError as error:
            if on_error is None:
                raise
            on_error(path, error)

    remarks: Counter[str] = Counter()
    listed = []
    for path in paths:
        with sparing_the_others(path):
            listing = list_input(path, skip=skip, exclude=exclude)
            listed.append((path, listing, list(_sources_in(listing, remarks))))

    named = read_named_labels(labels, skip) if labels and listed else None
    # Paired together, or each INPUT could take the same label for its own picture.
    paired = _pair_loose([(listing, found) for _, listing, found in listed], named) if named else {}
    sources: list[Source] = []
    for path, listing, found in listed:
        with sparing_the_others(path):
            chosen = _with_labels(found, listing, named, paired, split, remarks)
            if not chosen:
                raise no_such_split(split, str(path)) if split else no_images(path)
            sources += chosen
    return Input(listed[0][1].root if listed else "", _distinct(sources, remarks), named, remarks)


def _sources_in(listing: Listing, remarks: Counter[str]) -> Iterator[Source]:
    real = cache(real_folder)
    for entry in listing.chosen:
        kind = Kind.UNNAMED if entry.fault else kind_of(entry.uri)
        if listing.is_file and kind is Kind.OTHER:
            kind = Kind.UNNAMED
        if not listing.is_file and is_clutter(listing.relative(entry.uri)):
            remarks[CLUTTER_REMARK] += 1
        elif kind is Kind.OTHER:
            remarks.update(remark_on_other(entry.uri))
        else:
            folder, _, name = entry.uri.rpartition("/")
            linked = real(folder) != folder
            yield Source(entry, kind, real_name=f"{real(folder)}/{name}" if linked else "")


def _distinct(sources: Sequence[Source], remarks: Counter[str]) -> list[Source]:
    """One source for each file: the one with labels, then the one that is no link."""

    def merit(source: Source) -> tuple[bool, bool, bool]:
        return bool(source.labels_version), not source.entry.target, not source.real_name

    best: dict[str, Source] = {}
    for source in sources:
        if (rival := best.setdefault(source.identity, source)) is not source:
            best[source.identity] = max(rival, source, key=merit)
            if rival.entry.uri != source.entry.uri:
                remarks["a file that links also lead to was taken once"] += 1
    return list(best.values())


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
    """A shard's images in `splits`, with their labels. `images` maps paths to short forms."""
    if named:
        index = named.index
        full = {as_path(prefix) + path: path for path in images}
        pairs = index.pair({whole: images[path] for whole, path in full.items()})
        paired = {full[whole]: index.candidates[i] for whole, i in pairs.items()}
    else:
        paired = _labels_among(images, files, prefix, remarks)
    chosen = set().union(*(images_in_split(s, images, files, prefix, paired) for s in splits))
    return {path: paired.get(path) for path in images if not splits or path in chosen}


def _pair_loose(
    listed: Sequence[tuple[Listing, Sequence[Source]]], named: NamedLabels
) -> dict[str, Candidate]:
    """The named label of each loose image, by its identity."""
    short = {s.entry.uri: listing.relative(s.entry.uri) for listing, found in listed for s in found}
    loose = [s for _, found in listed for s in found if s.kind is not Kind.SHARD]
    paired: dict[str, Candidate] = {}
    # Several paths to one file would be rivals for its label, so each gets a turn of its own.
    while loose:
        turn = {s.entry.uri: s for s in _distinct(loose, Counter())}
        names = {uri: source.name for uri, source in turn.items()}
        for uri, index in named.index.pair({uri: short[uri] for uri in turn}, names).items():
            paired[turn[uri].identity] = named.index.candidates[index]
        loose = [s for s in loose if s.entry.uri not in turn and s.identity not in paired]
    return paired


def _with_labels(
    sources: Sequence[Source],
    listing: Listing,
    named: NamedLabels | None,
    paired: Mapping[str, Candidate],
    split: str | None,
    remarks: Counter[str],
) -> list[Source]:
    """The sources in `split`, shards first, each with what is known of its labels."""
    version = named.version if named else ""
    shards = [s._replace(labels_version=version) for s in sources if s.kind is Kind.SHARD]
    loose = [source for source in sources if source.kind is not Kind.SHARD]
    if loose:
        loose = _loose_with_labels(loose, listing, named, paired, split, remarks)
    if split:
        called_so = [s for s in shards if names_split(listing.relative(s.entry.uri), split)]
        shards = called_so or [s._replace(splits=(split,)) for s in shards if not loose]
    return shards + loose


def _loose_with_labels(
    loose: Sequence[Source],
    listing: Listing,
    named: NamedLabels | None,
    paired: Mapping[str, Candidate],
    split: str | None,
    remarks: Counter[str],
) -> list[Source]:
    nearby = [e for e in listing.nearby if not is_clutter(listing.relative(e.uri)) and not e.fault]
    nearby += [e for e in labels_around(listing) if not is_clutter(name_of(e.uri))]
    files = {entry.uri: Member.of(entry) for entry in nearby}
    images = {source.entry.uri: listing.relative(source.entry.uri) for source in loose}
    if named:
        labels = {s.entry.uri: paired[s.identity] for s in loose if s.identity in paired}
    else:
        labels = _labels_among(images, files, "", remarks)
    chosen = images_in_split(split, images, files, "", labels) if split else images
    return [
        source._replace(
            label=found.label,
            labels_version=found.label.version,
            label_id=named.index.id_of(found) if named else None,
        )
        if (found := labels.get(source.entry.uri))
        else source
        for source in loose
        if source.entry.uri in chosen
    ]


def _labels_among(
    images: Mapping[str, str], files: Mapping[str, Member], prefix: str, remarks: Counter[str]
) -> dict[str, Candidate]:
    found = Discovery(files, prefix)
    remarks.update(found.remarks)
    index = LabelIndex(found.candidates, prefix, elsewhere=False)
    return {path: index.candidates[i] for path, i in index.pair(images).items()}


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
