"""Labels that the user names with `--labels`: a file, a folder, a glob or shards."""

from dataclasses import dataclass
from functools import partial

from pipeline.annotations.discovery import Discovery, read_limited
from pipeline.annotations.pairing import LabelIndex
from pipeline.annotations.surroundings import class_lists_around
from pipeline.core.digest import fingerprint
from pipeline.core.errors import StorageError, UsageError
from pipeline.core.kinds import Kind, kind_of, suffix_of
from pipeline.core.limits import MAX_DATASET_LABEL_BYTES, MAX_IMAGE_LABEL_BYTES
from pipeline.storage import Entry, name_of
from pipeline.storage.archives import Member, open_archive
from pipeline.storage.files import PathLike
from pipeline.storage.listing import is_clutter, list_input

LABEL_SUFFIXES = ("xml", "txt", "json", "yaml", "yml", "names", "labels")


@dataclass(frozen=True)
class NamedLabels:
    index: LabelIndex
    version: str
    image_ids: dict[str, str]  # COCO's, by which a results file refers to images
    categories: dict[str, str]


def read_named_labels(path: PathLike, skip: str | None = None) -> NamedLabels:
    listing = list_input(path, skip=skip)
    files: dict[str, Member] = {}
    used = []
    for entry in listing.chosen:
        relative = listing.relative(entry.uri)
        if is_clutter(relative):
            continue
        if entry.fault:
            raise StorageError(entry.fault)
        if kind_of(relative) is Kind.SHARD and suffix_of(relative) != "parquet":
            found = text_members(entry)
            files |= {f"{relative}/{name}": member for name, member in found.items()}
            used.append(entry)
        elif suffix_of(relative) in LABEL_SUFFIXES:
            files[relative] = Member.of(entry)
            used.append(entry)
    if any(suffix_of(name) == "txt" for name in files):
        for entry in class_lists_around(listing):
            files.setdefault(name_of(entry.uri), Member.of(entry))
            used.append(entry)

    prefix = listing.root + "/"
    discovery = Discovery(files, prefix, named=True)
    if not discovery.candidates:
        raise UsageError(
            f"{path} holds no labels. Give VOC XML, COCO JSON, submitted Label Studio tasks, "
            "or YOLO text with a data.yaml or classes.txt."
        )
    return NamedLabels(
        LabelIndex(discovery.candidates, prefix, elsewhere=True),
        fingerprint([(entry.uri, entry.version) for entry in used]),
        discovery.image_ids,
        discovery.categories,
    )


def text_members(shard: Entry) -> dict[str, Member]:
    """A shard's text files, held in memory so that they outlive it."""
    found = {}
    with open_archive(shard) as archive:
        for name, member in archive.members.items():
            if suffix_of(name) in LABEL_SUFFIXES and not is_clutter(name):
                small = suffix_of(name) == "xml"
                limit = MAX_IMAGE_LABEL_BYTES if small else MAX_DATASET_LABEL_BYTES
                data = read_limited(member, f"{shard.uri}#{name}", limit)
                found[name] = Member(len(data), partial(bytes, data), shard.version)
    return found
