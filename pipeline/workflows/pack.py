"""`lookonce pack`: any input as evenly sized tar shards, with VOC XML beside each image."""

import tarfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from io import BytesIO
from itertools import chain

from pipeline import storage
from pipeline.annotations.paths import anchor_of
from pipeline.annotations.writing import voc_xml
from pipeline.core.digest import content_hash
from pipeline.core.errors import ImageError, LookonceError, UsageError
from pipeline.core.kinds import Kind, kind_of, without_suffix
from pipeline.core.pictures import open_image
from pipeline.core.progress import SILENT, Progress
from pipeline.core.records import Sample
from pipeline.inputs.slices import read_input
from pipeline.inputs.sources import Input, find_input, no_images
from pipeline.storage.files import PathLike
from pipeline.workflows.places import empty_folder

DEFAULT_SHARD_MB = 60.0  # just under a unit, so that one actor reads a shard in one request


@dataclass
class PackResult:
    dest: str
    shards: list[str] = field(default_factory=list)
    images: int = 0
    labelled: int = 0
    remarks: Counter[str] = field(default_factory=Counter)


def pack(
    input: PathLike,
    dest: PathLike,
    *,
    labels: PathLike | None = None,
    split: str | None = None,
    exclude: Sequence[str] = (),
    shard_mb: float = DEFAULT_SHARD_MB,
    progress: Progress = SILENT,
) -> PackResult:
    """Image bytes are copied as they are. A failure removes the shards written so far."""
    if not shard_mb > 0:
        raise UsageError(f"--shard-mb is {shard_mb:g}. It must be above 0.")
    result = PackResult(empty_folder(dest))
    found = find_input(input, labels=labels, split=split, exclude=exclude, skip=result.dest)
    result.remarks += found.remarks
    total = max(1, sum(source.entry.size for source in found.sources))
    even_share = total / -(-total // (shard_mb * 1e6))
    progress.start("Packing", total)
    try:
        _write_shards(_members(found, result), even_share, result, progress)
    except BaseException:
        storage.delete(result.shards)  # a later run would take part of the input for all of it
        raise
    if not result.images:
        raise no_images(input)
    return result


def _write_shards(
    samples: Iterator[dict[str, bytes]], share: float, result: PackResult, progress: Progress
) -> None:
    packed = 0
    for first in samples:
        uri = f"{result.dest}/shard-{len(result.shards):06}.tar"
        result.shards.append(uri)
        with storage.writing(uri) as file, tarfile.open(fileobj=file, mode="w") as tar:
            for members in chain([first], samples):
                for name, data in members.items():
                    info = tarfile.TarInfo(name)
                    info.size = len(data)
                    tar.addfile(info, BytesIO(data))
                image_bytes = len(next(iter(members.values())))
                packed += image_bytes
                progress.advance(image_bytes, 1)
                if packed >= share * len(result.shards):
                    break


def _members(found: Input, result: PackResult) -> Iterator[dict[str, bytes]]:
    taken: set[int] = set()
    for sample in read_input(found):
        if sample.fault:
            raise LookonceError(f"{sample.image}: {sample.fault}. Leave it out with --exclude.")
        name = _member_name(sample, found.root)
        while hash(anchor_of(name)) in taken:  # or it would get another image's labels
            stem = without_suffix(name)
            name = f"{stem}-{content_hash(sample.image.encode())[:8]}{name[len(stem) :]}"
        taken.add(hash(anchor_of(name)))
        members = {name: sample.data}
        result.images += 1
        if sample.truth is not None:
            try:
                _, geometry = open_image(sample.data)
            except ImageError:
                result.remarks["an unreadable image was packed without its labels"] += 1
            else:
                truth, remarks = sample.truth.fitted(geometry)
                members[f"{without_suffix(name)}.xml"] = voc_xml(
                    name, replace(truth, size=geometry[:2])
                )
                result.remarks.update(remarks)
                result.labelled += 1
        yield members


def _member_name(sample: Sample, root: str) -> str:
    """The image's own path, made safe for whoever unpacks the shard."""
    path = sample.image.removeprefix(root + "/") if sample.image == sample.source else sample.key
    name = "/".join(part.lstrip(".") for part in path.split("/") if part.strip(".")) or "image"
    return name if kind_of(name) is Kind.IMAGE else f"{name}.jpg"
