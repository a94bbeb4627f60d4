"""From an INPUT to its sources: listing it, choosing a split, and pairing loose labels."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from pipeline.annotations.account import LabelAccount
from pipeline.annotations.candidates import Candidate
from pipeline.annotations.named import NamedLabels, read_named_labels
from pipeline.annotations.paths import is_segmentation_mask, names_split
from pipeline.annotations.splits import images_in_splits, no_such_split
from pipeline.core.errors import LookonceError, UsageError
from pipeline.core.kinds import Kind, kind_of, suffix_of
from pipeline.inputs.labels import files_near, labels_among, named_labels_of
from pipeline.inputs.manifests.files import Listed, list_manifest, may_have_labels
from pipeline.inputs.manifests.formats import is_manifest
from pipeline.inputs.packs import refuse_unfinished_pack
from pipeline.inputs.sources import (
    CLUTTER_REMARK,
    DEFAULT_FPS,
    MASK_REMARK,
    Input,
    Source,
    check_fps,
    no_images,
    remark_on_other,
)
from pipeline.inputs.yaml_input import list_data_set
from pipeline.storage import Entry
from pipeline.storage.files import PathLike, real_folder
from pipeline.storage.listing import Listing, is_clutter, list_input


class _Listed(NamedTuple):
    """One INPUT, before its labels are looked for."""

    path: PathLike
    listing: Listing
    shards: list[Source]
    videos: list[Source]
    loose: list[Source]
    splits: list[str]  # none means all of it
    data_yaml: Entry | None
    manifest: Listed | None = None


def find_input(
    path: PathLike,
    *,
    labels: PathLike | None = None,
    split: str | None = None,
    exclude: Sequence[str] = (),
    skip: str | None = None,
    fps: float = DEFAULT_FPS,
    image_column: str | None = None,
) -> Input:
    return find_inputs(
        [path],
        labels=labels,
        split=split,
        exclude=exclude,
        skip=skip,
        fps=fps,
        image_column=image_column,
    )


def find_inputs(
    paths: Sequence[PathLike],
    *,
    labels: PathLike | None = None,
    split: str | None = None,
    exclude: Sequence[str] = (),
    skip: str | None = None,
    fps: float = DEFAULT_FPS,
    image_column: str | None = None,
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

    check_fps(fps)
    remarks, account = Counter[str](), LabelAccount()
    listed = []
    for path in paths:
        with sparing_the_others(path):
            listed.append(_list(path, split, exclude, skip, image_column, remarks))

    named = read_named_labels(labels, skip) if labels and listed else None
    # Paired together, or each INPUT could take the same label for its own picture.
    paired = _pair_loose(listed, named, account) if named else {}
    sources: list[Source] = []
    for one in listed:
        with sparing_the_others(one.path):
            loose = _chosen_loose(one, named, paired, account)
            videos = _chosen_videos(one, named, fps)
            if not (chosen := _chosen_shards(one, named, bool(loose)) + videos + loose):
                raise _nothing_chosen(one, split)
            sources += chosen
    root = listed[0].listing.root if listed else ""
    manifests = [one.manifest for one in listed if one.manifest]
    return Input(
        root,
        _distinct(sources, remarks),
        named,
        remarks,
        account=account,
        manifests=[one.manifest for one in manifests],
        unreachable={name: why for one in manifests for name, why in one.unreachable.items()},
    )


def _nothing_chosen(listed: _Listed, split: str | None) -> LookonceError:
    if listed.manifest and listed.manifest.unreachable and not listed.loose:
        first = next(iter(listed.manifest.unreachable.values()))
        return UsageError(f"{first} No other file that it names was found either.")
    return no_such_split(split, str(listed.path)) if split else no_images(listed.path)


def _list(
    path: PathLike,
    split: str | None,
    exclude: Sequence[str],
    skip: str | None,
    image_column: str | None,
    remarks: Counter[str],
) -> _Listed:
    listing, data_yaml = list_input(path, skip=skip, exclude=exclude), None
    splits: list[str] = []
    if listing.is_file and listing.chosen and suffix_of(listing.chosen[0].uri) in ("yaml", "yml"):
        data_yaml = listing.chosen[0]
        listing, splits = list_data_set(data_yaml, skip, exclude)
    manifest = None
    if listing.is_file and listing.chosen and is_manifest(listing.chosen[0], image_column):
        manifest = list_manifest(listing.chosen[0], image_column, exclude)
        listing = manifest.listing
    refuse_unfinished_pack(listing)
    sources = list(_sources_named(manifest, remarks) if manifest else _sources_in(listing, remarks))
    shards = [source for source in sources if source.kind is Kind.SHARD and not data_yaml]
    videos = [source for source in sources if source.kind is Kind.VIDEO and not data_yaml]
    loose = [source for source in sources if not source.kind.has_parts]
    return _Listed(
        path, listing, shards, videos, loose, [split] if split else splits, data_yaml, manifest
    )


def _sources_in(listing: Listing, remarks: Counter[str]) -> Iterator[Source]:
    real = cache(real_folder)
    for entry in listing.chosen:
        kind = Kind.UNNAMED if entry.fault else kind_of(entry.uri)
        if listing.is_file and kind is Kind.OTHER:
            kind = Kind.UNNAMED
        if not listing.is_file and is_clutter(listing.relative(entry.uri)):
            remarks[CLUTTER_REMARK] += 1
        elif is_segmentation_mask(listing.relative(entry.uri)):
            remarks[MASK_REMARK] += 1
        elif kind is Kind.OTHER:
            remarks.update(remark_on_other(entry.uri))
        else:
            folder, _, name = entry.uri.rpartition("/")
            linked = real(folder) != folder
            yield Source(entry, kind, real_name=f"{real(folder)}/{name}" if linked else "")


def _sources_named(listed: Listed, remarks: Counter[str]) -> Iterator[Source]:
    """A manifest's word is taken for it that a file is an image, whatever it is called."""
    remarks["a row of a manifest names no file"] += listed.manifest.files.null_count
    remarks["a file that a manifest names could not be found"] += len(listed.unreachable)
    remarks += Counter()  # which drops the zeros
    for entry in listed.listing.chosen:
        kind = kind_of(entry.uri)
        yield Source(entry, kind if kind.has_parts else Kind.IMAGE)
    yield from (Source(entry, Kind.IMAGE, url=url) for entry, url in listed.urls.items())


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


def _pair_loose(
    listed: Sequence[_Listed], named: NamedLabels, account: LabelAccount
) -> dict[str, Candidate]:
    """The named labels of each loose image, by its identity."""
    short = {s.entry.uri: one.listing.relative(s.entry.uri) for one in listed for s in one.loose}
    loose = [source for one in listed for source in one.loose]
    paired: dict[str, Candidate] = {}
    # Several paths to one file would be rivals for its labels, so each gets a turn of its own.
    while loose:
        turn = {s.entry.uri: s for s in _distinct(loose, Counter())}
        names = {uri: source.name for uri, source in turn.items()}
        found = named_labels_of({uri: short[uri] for uri in turn}, named, account, names)
        paired |= {turn[uri].identity: candidate for uri, candidate in found.items()}
        loose = [s for s in loose if s.entry.uri not in turn and s.identity not in paired]
    return paired


def _chosen_shards(listed: _Listed, named: NamedLabels | None, has_loose: bool) -> list[Source]:
    """The shards that are named for the split, or else all of them, to be searched inside."""
    shards = [s._replace(labels_version=named.version if named else "") for s in listed.shards]
    if not (shards and listed.splits):
        return shards
    [split] = listed.splits
    called_so = [s for s in shards if names_split(listed.listing.relative(s.entry.uri), split)]
    return called_so or [s._replace(splits=(split,)) for s in shards if not has_loose]


def _chosen_videos(listed: _Listed, named: NamedLabels | None, fps: float) -> list[Source]:
    """With a split, those whose folder or name is called so."""
    return [
        video._replace(fps=float(fps), labels_version=named.version if named else "")
        for video in listed.videos
        if all(names_split(listed.listing.relative(video.entry.uri), s) for s in listed.splits)
    ]


def _chosen_loose(
    listed: _Listed,
    named: NamedLabels | None,
    paired: Mapping[str, Candidate],
    account: LabelAccount,
) -> list[Source]:
    """The loose images of the splits, each with its labels."""
    if not listed.loose:
        return []
    if listed.manifest and not (named or listed.splits or may_have_labels(listed.listing)):
        return listed.loose
    images = {s.entry.uri: listed.listing.relative(s.entry.uri) for s in listed.loose}
    files = files_near(listed.listing, listed.data_yaml) if listed.splits or not named else {}
    if named:
        labels = {s.entry.uri: paired[s.identity] for s in listed.loose if s.identity in paired}
    else:
        labels = labels_among(images, files, "", account)
    chosen = images_in_splits(listed.splits, images, files, "", labels)
    return [
        source._replace(
            label=found.label,
            labels_version=found.label.version,
            label_id=named.index.id_of(found) if named else None,
        )
        if (found := labels.get(source.entry.uri))
        else source
        for source in listed.loose
        if source.entry.uri in chosen
    ]
