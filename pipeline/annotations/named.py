"""Labels that the user names with `--labels`: a file, a folder, a glob or shards."""

from dataclasses import dataclass
from functools import partial

from pipeline.annotations.account import LabelAccount
from pipeline.annotations.candidates import Rank, read_limited
from pipeline.annotations.data_sets import TABLE_SUFFIXES
from pipeline.annotations.discovery import Discovery
from pipeline.annotations.pairing import LabelIndex
from pipeline.annotations.surroundings import class_lists_around
from pipeline.core.digest import fingerprint
from pipeline.core.errors import StorageError, UsageError
from pipeline.core.kinds import Kind, kind_of, suffix_of
from pipeline.core.limits import MAX_DATASET_LABEL_BYTES
from pipeline.storage import Entry, name_of
from pipeline.storage.archives import Member, open_archive
from pipeline.storage.files import PathLike
from pipeline.storage.listing import is_clutter, list_input

LABEL_SUFFIXES = ("xml", "txt", "json", "yaml", "yml", "names", "labels", *TABLE_SUFFIXES, "md")
_FORMS = (
    "Give VOC or CVAT XML; COCO, LabelMe or submitted Label Studio JSON; CSV of boxes; "
    "metadata.jsonl; or YOLO text with a data.yaml or classes.txt."
)


@dataclass(frozen=True)
class NamedLabels:
    index: LabelIndex
    version: str
    image_ids: dict[str, str]  # COCO's, by which a results file refers to images
    categories: dict[str, str]
    account: LabelAccount  # of the files as they were read, before any is paired


def read_named_labels(path: PathLike, skip: str | None = None) -> NamedLabels:
    listing = list_input(path, skip=skip)
    files: dict[str, Member] = {}
    listed: list[tuple[str, Entry]] = []
    for entry in listing.chosen:
        relative = listing.relative(entry.uri)
        if is_clutter(relative):
            continue
        if entry.fault:
            raise StorageError(entry.fault)
        if kind_of(relative) is Kind.SHARD and suffix_of(relative) != "parquet":
            found = text_members(entry)
            files |= {f"{relative}/{name}": member for name, member in found.items()}
            listed.append((relative, entry))
        elif suffix_of(relative) in LABEL_SUFFIXES:
            files[relative] = Member.of(entry)
            listed.append((relative, entry))
    if any(suffix_of(name) == "txt" or name_of(name) == "metadata.jsonl" for name in files):
        for entry in class_lists_around(listing):
            files.setdefault(name_of(entry.uri), Member.of(entry))
            listed.append((name_of(entry.uri), entry))

    prefix = listing.root + "/"
    shard = name_of(listing.chosen[0].uri) if listing.is_file else ""
    discovery = Discovery(files, prefix, named=True, shard=shard if shard not in files else "")
    if all(candidate.rank is Rank.DOUBTFUL for candidate in discovery.candidates):
        raise UsageError(
            " ".join([f"{path} holds no labels.", *discovery.account.remarks(), _FORMS])
        )
    # Tables and documents lie among labels for other reasons too, so they count only if used.
    used = discovery.class_lists.used | {candidate.origin for candidate in discovery.candidates}
    versions = [
        (entry.uri, entry.version)
        for name, entry in listed
        if name in used or suffix_of(name) not in (*TABLE_SUFFIXES, "md")
    ]
    return NamedLabels(
        LabelIndex(discovery.candidates, prefix, elsewhere=True),
        fingerprint(versions),
        discovery.image_ids,
        discovery.categories,
        discovery.account,
    )


def text_members(shard: Entry) -> dict[str, Member]:
    """A shard's text files, held in memory so that they outlive it."""
    found = {}
    with open_archive(shard) as archive:
        for name, member in archive.members.items():
            if suffix_of(name) in LABEL_SUFFIXES and not is_clutter(name):
                data = read_limited(member, f"{shard.uri}#{name}", MAX_DATASET_LABEL_BYTES)
                found[name] = Member(len(data), partial(bytes, data), shard.version)
    return found
