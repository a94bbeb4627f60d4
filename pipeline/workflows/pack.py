"""`lookonce pack`: any input as evenly sized tar shards, with VOC XML beside each image."""

import tarfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from io import BytesIO
from itertools import chain

from pipeline import storage
from pipeline.annotations.pairing import LabelOwners
from pipeline.annotations.paths import anchor_of
from pipeline.annotations.writing import voc_xml
from pipeline.core.digest import content_hash, fingerprint
from pipeline.core.errors import ImageError, LabelError, LookonceError, ShardError, UsageError
from pipeline.core.kinds import Kind, kind_of, without_suffix
from pipeline.core.names import printable
from pipeline.core.pictures import open_image
from pipeline.core.progress import SILENT, Progress
from pipeline.core.records import Sample
from pipeline.inputs.finding import find_input
from pipeline.inputs.slices import read_slices
from pipeline.inputs.sources import DEFAULT_FPS, Input, group_sources, no_images
from pipeline.storage.addresses import is_url
from pipeline.storage.files import PathLike
from pipeline.workflows.pack_folder import PackFolder, Receipt, holding, require_new_or_unfinished
from pipeline.workflows.places import lasting_folder

DEFAULT_SHARD_MB = 60.0  # just under a unit, so that one actor reads a shard in one request
_SIZED = (Kind.IMAGE, Kind.UNNAMED, Kind.SHARD)  # sources that are as large as their images

Place = tuple[int, int, int]  # a group of sources, a slice of it, and a sample of that


@dataclass
class PackResult:
    dest: str
    shards: list[str] = field(default_factory=list)
    images: int = 0
    labelled: int = 0
    remarks: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)  # what became of the label files


def pack(
    input: PathLike,
    dest: PathLike,
    *,
    labels: PathLike | None = None,
    split: str | None = None,
    exclude: Sequence[str] = (),
    fps: float = DEFAULT_FPS,
    image_column: str | None = None,
    shard_mb: float = DEFAULT_SHARD_MB,
    progress: Progress = SILENT,
) -> PackResult:
    """Copy the images of `input`, with their labels, into tar shards under `dest`.

    After a kill or a storage fault, the same call carries on. A fault in the input removes the
    shards written so far, because the corrected input will be cut in other places.
    """
    if not shard_mb > 0:
        raise UsageError(f"--shard-mb is {shard_mb:g}. It must be above 0.")
    uri = lasting_folder(dest)
    require_new_or_unfinished(uri)
    exclude = [exclude] if isinstance(exclude, str) else exclude
    found = find_input(
        input,
        labels=labels,
        split=split,
        exclude=exclude,
        skip=uri,
        fps=fps,
        image_column=image_column,
    )
    total = max(1, sum(source.entry.size for source in found.sources))
    even_share = total / max(1, -(-total // (shard_mb * 1e6)))
    if any(source.kind not in _SIZED or source.url for source in found.sources):
        even_share = shard_mb * 1e6
    sources = [(s.entry.uri, s.version, s.labels_version, s.splits) for s in found.sources]
    with holding(uri, progress) as folder:
        done = folder.begin(storage.resolve(input), fingerprint(sources, even_share))
        packer = _Packer(found, folder, done)
        progress.start("Packing", total - packer.image_bytes)
        try:
            packer.write_shards(even_share, progress)
            if not packer.result.images:
                raise no_images(input)
        except (UsageError, ShardError, LabelError, ImageError):
            folder.abandon()
            raise
        folder.finish()
    packer.result.notes = found.describe_labels()
    return packer.result


class _Packer:
    def __init__(self, found: Input, folder: PackFolder, done: Sequence[Receipt]) -> None:
        self._found, self._folder = found, folder
        self.result = PackResult(folder.uri, remarks=found.remarks.copy())
        self.image_bytes = 0
        # An image is named by the path that led to it, even through a linked folder.
        self._paths = {
            printable(source.name): printable(source.entry.uri.removeprefix(found.root + "/"))
            for source in found.sources
        }
        self._taken = {hash(anchor_of(name)) for receipt in done for name in receipt.names}
        self._owners = LabelOwners()
        for receipt in done:
            self._count(receipt)
            for claim in receipt.claims:
                self._owners.claim(*claim)
        self._last = tuple(done[-1].last if done else Receipt.last)
        self._receipt = Receipt()  # of the shard being written

    def write_shards(self, share: float, progress: Progress) -> None:
        samples = self._remaining()
        for first in samples:
            number, receipt = len(self.result.shards), self._receipt
            uri = self._folder.shard(number)
            with storage.writing(uri) as file, tarfile.open(fileobj=file, mode="w") as tar:
                for receipt.last, sample in chain([first], samples):
                    for name, data in self._members(sample, receipt):
                        info = tarfile.TarInfo(name)
                        info.size = len(data)
                        tar.addfile(info, BytesIO(data))
                    receipt.image_bytes += len(sample.data)
                    progress.advance(len(sample.data), 1)
                    if self.image_bytes + receipt.image_bytes >= share * (number + 1):
                        break
            self._folder.record(number, receipt)
            self._count(receipt)
            self._receipt = Receipt()
        self._count_notes(self._receipt)  # of any last slices that held no image

    def _count(self, receipt: Receipt) -> None:
        result = self.result
        result.shards.append(self._folder.shard(len(result.shards)))
        result.images += len(receipt.names)
        result.labelled += receipt.labelled
        self.image_bytes += receipt.image_bytes
        self._count_notes(receipt)

    def _count_notes(self, receipt: Receipt) -> None:
        self.result.remarks.update(receipt.remarks)
        self._found.account.add(receipt.account)

    def _remaining(self) -> Iterator[tuple[Place, Sample]]:
        last_group, last_part, _ = self._last
        for group, sources in enumerate(group_sources(self._found.sources)):
            if group < last_group:
                continue
            packed = range(last_part if group == last_group else 0)
            for piece in read_slices(sources, self._found.labels, packed):
                for failure in piece.failures.values():
                    raise LookonceError(failure)
                if (group, piece.part, 0) > self._last:
                    self._receipt.remarks.update(piece.remarks)
                    self._receipt.account.add(piece.account)
                for index, sample in enumerate(piece.samples):
                    if (place := (group, piece.part, index)) <= self._last:
                        continue
                    if sample.fault and sample.frame:  # --exclude cannot name it
                        self._receipt.remarks["a frame that cannot be decoded was left out"] += 1
                    elif sample.is_missing or (sample.fault and is_url(sample.source)):
                        self._receipt.remarks["an image whose download failed was left out"] += 1
                    else:
                        yield place, sample

    def _members(self, sample: Sample, receipt: Receipt) -> Iterator[tuple[str, bytes]]:
        if sample.fault:
            raise ImageError(f"{sample.image}: {sample.fault}. Leave it out with --exclude.")
        if sample.label_id:
            receipt.claims.append((sample.label_id, sample.image, sample.hash))
            self._owners.claim(*receipt.claims[-1])
        name = self._member_name(sample)
        receipt.names.append(name)
        yield name, sample.data
        if sample.truth is None:
            return
        try:
            _, geometry = open_image(sample.data)
        except ImageError:
            receipt.remarks["an unreadable image was packed without its labels"] += 1
            return
        truth, remarks = sample.truth.fitted(geometry)
        receipt.remarks.update(remarks)
        receipt.labelled += 1
        yield f"{without_suffix(name)}.xml", voc_xml(name, replace(truth, size=geometry[:2]))

    def _member_name(self, sample: Sample) -> str:
        """The image's own path, made unique, and safe for whoever unpacks the shard."""
        path = self._paths.get(sample.image, sample.key).rpartition("://")[2]
        name = "/".join(part.lstrip(".") for part in path.split("/") if part.strip(".")) or "image"
        name = name if kind_of(name) is Kind.IMAGE else f"{name}.jpg"
        while hash(anchor_of(name)) in self._taken:  # or it would get another image's labels
            stem = without_suffix(name)
            name = f"{stem}-{content_hash(sample.image.encode())[:8]}{name[len(stem) :]}"
        self._taken.add(hash(anchor_of(name)))
        return name
