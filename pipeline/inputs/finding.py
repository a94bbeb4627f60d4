"""From an INPUT to its sources: choosing a split, and pairing loose labels."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from pipeline.annotations.account import LabelAccount
from pipeline.annotations.candidates import Candidate
from pipeline.annotations.named import NamedLabels, read_named_labels
from pipeline.annotations.paths import names_split
from pipeline.annotations.splits import images_in_splits, no_such_split
from pipeline.core.errors import LookonceError, UsageError
from pipeline.inputs.contents import Contents, contents_of
from pipeline.inputs.labels import files_near, labels_among, named_labels_of
from pipeline.inputs.manifests.files import may_have_labels
from pipeline.inputs.sources import (
    DEFAULT_FPS,
    Input,
    Source,
    check_fps,
    no_images,
)
from pipeline.storage.files import PathLike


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
            listed.append(contents_of(path, split, exclude, skip, image_column, remarks))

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


def _nothing_chosen(listed: Contents, split: str | None) -> LookonceError:
    if listed.manifest and listed.manifest.unreachable and not listed.loose:
        first = next(iter(listed.manifest.unreachable.values()))
        return UsageError(f"{first} No other file that it names was found either.")
    return no_such_split(split, str(listed.path)) if split else no_images(listed.path)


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
    listed: Sequence[Contents], named: NamedLabels, account: LabelAccount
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


def _chosen_shards(listed: Contents, named: NamedLabels | None, has_loose: bool) -> list[Source]:
    """The shards that are named for the split, or else all of them, to be searched inside."""
    shards = [s._replace(labels_version=named.version if named else "") for s in listed.shards]
    if not (shards and listed.splits):
        return shards
    [split] = listed.splits
    called_so = [s for s in shards if names_split(listed.listing.relative(s.entry.uri), split)]
    return called_so or [s._replace(splits=(split,)) for s in shards if not has_loose]


def _chosen_videos(listed: Contents, named: NamedLabels | None, fps: float) -> list[Source]:
    """With a split, those whose folder or name is called so."""
    return [
        video._replace(fps=float(fps), labels_version=named.version if named else "")
        for video in listed.videos
        if all(names_split(listed.listing.relative(video.entry.uri), s) for s in listed.splits)
    ]


def _chosen_loose(
    listed: Contents,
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
