"""`lookonce export`: an OUTPUT's boxes as label files, crops or drawn pictures."""

import csv
import heapq
import io
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from pipeline import storage
from pipeline.annotations.exports import WRITERS, Exported
from pipeline.annotations.paths import export_stem
from pipeline.core.errors import UsageError
from pipeline.core.kinds import suffix_of
from pipeline.core.progress import SILENT, Progress
from pipeline.core.threads import IO_THREADS, threaded_map
from pipeline.inputs.originals import Originals
from pipeline.report import pictures
from pipeline.report.colours import Palette
from pipeline.results.reading import LabelledImage, doubt
from pipeline.storage.files import PathLike
from pipeline.storage.parquet import BOX_COLUMNS
from pipeline.workflows.box_filter import BoxFilter
from pipeline.workflows.places import empty_folder, whole_output

ExportFormat = Literal["coco", "yolo", "voc", "label-studio", "crops", "drawn"]

_DECODERS = min(os.cpu_count() or 1, IO_THREADS)

WriteRow = Callable[[Sequence[object]], object]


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
    classes: str | Sequence[str] | None = None,
    min_score: float | None = None,
    review: int | None = None,
    accepted_only: bool = False,
    images: bool = True,
    progress: Progress = SILENT,
) -> ExportResult:
    """Write the boxes of `output` into the new folder `dest`.

    With `review`, only that many images: those most likely to hold mistakes, worst first.
    """
    if format not in get_args(ExportFormat):
        raise UsageError(f"--format is {format!r}. Use one of {', '.join(get_args(ExportFormat))}.")
    if format not in WRITERS and not images:
        raise UsageError(f"--format {format} writes only images. Leave out --no-images.")
    if review is not None and review < 1:
        raise UsageError(f"--review is {review}. It must be at least 1.")
    held = whole_output(output)
    units, wanted = held.units, BoxFilter.of(held, classes, min_score)
    result = ExportResult(empty_folder(dest), remarks=Counter(wanted.remarks))
    if accepted_only and not all(unit.thresholds for unit in units):
        raise UsageError(
            f"Some boxes in {output} have no verdict. Run `lookonce detect --thresholds` first."
        )

    total = sum(unit.images - unit.errors for unit in units)
    progress.start("Exporting", min(review or total, total))
    chosen: Iterable[LabelledImage] = map(wanted.apply, held.images(units, accepted_only))
    if review:
        # Kept in the tables' order, so that each shard is opened once.
        worst = heapq.nlargest(review, enumerate(chosen), key=lambda item: doubt(item[1]))
        chosen = [image for _, image in sorted(worst)]
    chosen = _advancing(chosen, progress)
    if format == "crops" or (format == "drawn" and (wanted.is_narrowing or accepted_only)):
        chosen = (image for image in chosen if image.labels)

    with storage.writing(f"{result.dest}/sources.csv") as file:
        text = io.TextIOWrapper(file, "utf-8", newline="")
        write_row, names = csv.writer(text).writerow, list(wanted.classes)
        if format == "crops":
            write_row(["name", "image", "score", *BOX_COLUMNS])
            storage.write_many(result.dest, _crops(chosen, names, write_row, result))
        elif format == "drawn":
            write_row(["name", "image"])
            storage.write_many(f"{result.dest}/images", _drawn(chosen, names, write_row, result))
        else:
            write_row(["name", "image"])
            named = _copied(chosen, result) if images else ((i, _own_name(i)) for i in chosen)
            if review:
                named = iter(sorted(named, key=lambda item: -doubt(item[0])))
            WRITERS[format](result.dest, names, _exported(named, write_row, result))
        text.detach()
    return result


def _advancing(images: Iterable[LabelledImage], progress: Progress) -> Iterator[LabelledImage]:
    for image in images:
        yield image
        progress.advance(1, 1)


def with_originals(
    images: Iterable[LabelledImage], remarks: Counter[str]
) -> Iterator[tuple[LabelledImage, bytes]]:
    """Each image with its file's bytes. Those that are gone are counted in `remarks`."""
    with Originals() as store:
        for image in images:
            if data := store.read(image.row):
                yield image, data
            else:
                remarks["an image that has since vanished or changed was left out"] += 1


def _count(image: LabelledImage, result: ExportResult) -> None:
    result.images += 1
    result.boxes += len(image.labels)


def _own_name(image: LabelledImage) -> str:
    return f"{export_stem(image.row['image'])}.{suffix_of(image.row['key']) or 'jpg'}"


def _copied(
    images: Iterable[LabelledImage], result: ExportResult
) -> Iterator[tuple[LabelledImage, str]]:
    def copy(original: tuple[LabelledImage, bytes]) -> tuple[LabelledImage, str]:
        name, data = pictures.upright_copy(*original)
        storage.write(f"{result.dest}/images/{name}", data)
        return original[0], name

    return threaded_map(copy, with_originals(images, result.remarks))


def _exported(
    named: Iterable[tuple[LabelledImage, str]], write_row: WriteRow, result: ExportResult
) -> Iterator[Exported]:
    for image, name in named:
        row = image.row
        write_row([name, row["image"]])
        _count(image, result)
        yield Exported(name, row["image"], row["width"], row["height"], row["model"], *image[1:])


def _drawn(
    images: Iterable[LabelledImage], classes: list[str], write_row: WriteRow, result: ExportResult
) -> Iterator[pictures.PictureFile]:
    palette, originals = Palette(classes), with_originals(images, result.remarks)
    for image, file in threaded_map(
        lambda pair: (pair[0], pictures.drawn_copy(*pair, palette)), originals, _DECODERS
    ):
        write_row([file.name, image.row["image"]])
        _count(image, result)
        yield file


def _crops(
    images: Iterable[LabelledImage], classes: list[str], write_row: WriteRow, result: ExportResult
) -> Iterator[pictures.PictureFile]:
    folders, originals = pictures.class_folders(classes), with_originals(images, result.remarks)
    for image, files in threaded_map(
        lambda pair: (pair[0], pictures.crops(*pair, folders)), originals, _DECODERS
    ):
        _count(image, result)
        for file, score, box in zip(files, image.scores, image.boxes.round(2), strict=True):
            write_row([file.name, image.row["image"], round(score, 4), *box.tolist()])
            yield file
