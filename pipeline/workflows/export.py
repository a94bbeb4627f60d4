"""`lookonce export`."""

import csv
import heapq
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from pipeline import storage
from pipeline.annotations.exports import WRITERS, Exported, ExportFormat
from pipeline.annotations.paths import export_stem
from pipeline.core.errors import UsageError
from pipeline.core.kinds import suffix_of
from pipeline.core.pictures import decode, open_image
from pipeline.core.progress import SILENT, Progress
from pipeline.core.provenance import encode_copy, original_hash
from pipeline.core.threads import threaded_map
from pipeline.inputs.originals import Originals
from pipeline.results.reading import LabelledImage, doubt
from pipeline.storage.files import PathLike
from pipeline.workflows.places import empty_folder, whole_output


@dataclass
class ExportResult:
    dest: str
    images: int = 0
    boxes: int = 0
    remarks: Counter[str] = field(default_factory=Counter)


def export(
    output: PathLike,
    dest: PathLike,
    *,
    format: ExportFormat,
    review: int | None = None,
    accepted_only: bool = False,
    images: bool = True,
    progress: Progress = SILENT,
) -> ExportResult:
    """With `review`, only that many images: those most likely to hold mistakes, worst first."""
    if format not in WRITERS:
        raise UsageError(f"--format is {format!r}. Use one of {', '.join(WRITERS)}.")
    if review is not None and review < 1:
        raise UsageError(f"--review is {review}. It must be at least 1.")
    held, result = whole_output(output), ExportResult(empty_folder(dest))
    units = held.units
    if accepted_only and not all(unit.thresholds for unit in units):
        raise UsageError(
            f"Some boxes in {output} have no verdict. Run `lookonce detect --thresholds` first."
        )
    models = sorted({unit.model for unit in units})
    classes = dict.fromkeys(name for m in models for name in held.model(m).classes)

    chosen: Iterable[LabelledImage] = held.images(units, accepted_only)
    if review:
        # Kept in the tables' order, so that each shard is opened once.
        chosen = [
            image
            for _, image in sorted(
                heapq.nlargest(review, enumerate(chosen), key=lambda item: doubt(item[1]))
            )
        ]
    total = sum(unit.images - unit.errors for unit in units)
    progress.start("Exporting", min(review or total, total))
    named = (
        _with_copies(chosen, result) if images else ((image, _own_name(image)) for image in chosen)
    )
    if review:
        named = iter(sorted(named, key=lambda item: -doubt(item[0])))
    with storage.writing(f"{result.dest}/sources.csv") as file:
        text = io.TextIOWrapper(file, "utf-8", newline="")
        WRITERS[format](result.dest, list(classes), _recorded(named, text, result, progress))
        text.detach()
    return result


def _own_name(image: LabelledImage) -> str:
    return f"{export_stem(image.row['image'])}.{suffix_of(image.row['key']) or 'jpg'}"


def _with_copies(
    images: Iterable[LabelledImage], result: ExportResult
) -> Iterator[tuple[LabelledImage, str]]:
    def originals() -> Iterator[tuple[LabelledImage, bytes]]:
        with Originals() as store:
            for image in images:
                if data := store.read(image.row):
                    yield image, data
                else:
                    result.remarks["an image that has since vanished or changed was left out"] += 1

    return threaded_map(partial(_copy_upright, result.dest), originals())


def _copy_upright(dest: str, original: tuple[LabelledImage, bytes]) -> tuple[LabelledImage, str]:
    """Tools disagree about EXIF rotation and rare formats, so those become plain JPEGs."""
    image, data = original
    header, geometry = open_image(data)
    suffix = {"JPEG": "jpg", "PNG": "png"}.get(header.format or "")
    if not suffix or geometry.orientation != 1 or header.mode not in ("RGB", "L"):
        data, suffix = encode_copy(decode(data)[0], original_hash(data))
    name = f"{export_stem(image.row['image'])}.{suffix}"
    storage.write(f"{dest}/images/{name}", data)
    return image, name


def _recorded(
    named: Iterable[tuple[LabelledImage, str]],
    sources: io.TextIOBase,
    result: ExportResult,
    progress: Progress,
) -> Iterator[Exported]:
    table = csv.writer(sources)
    table.writerow(["name", "image"])
    for image, name in named:
        row = image.row
        table.writerow([name, row["image"]])
        result.images += 1
        result.boxes += len(image.labels)
        progress.advance(1, 1)
        yield Exported(name, row["image"], row["width"], row["height"], row["model"], *image[1:])
