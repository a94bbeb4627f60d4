"""`lookonce evaluate`: score saved predictions from labels alone."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pipeline import storage
from pipeline.annotations.account import LabelAccount, Note
from pipeline.annotations.alignment import Aligned, align
from pipeline.annotations.class_numbers import name_classes
from pipeline.annotations.named import NamedLabels, read_named_labels
from pipeline.annotations.predictions import SavedPredictions, read_predictions
from pipeline.core.boxes import Array
from pipeline.core.classes import ClassNames
from pipeline.core.digest import content_hash
from pipeline.core.errors import UsageError
from pipeline.core.kinds import without_suffix
from pipeline.core.names import class_key, counted, distinct_classes, first_few
from pipeline.core.progress import SILENT, Progress
from pipeline.core.records import Truth
from pipeline.labelling.labeller import own_labels_refused
from pipeline.metrics.ap import ap_table
from pipeline.metrics.matches import match_table
from pipeline.metrics.matching import MATCH_IOU, Predicted
from pipeline.metrics.ranking import MatchRows, rank
from pipeline.metrics.tables import MATCHES
from pipeline.results import Output
from pipeline.results.predictions import saved_predictions
from pipeline.results.runs import Run, refuse_foreign_files
from pipeline.results.scoring import ap_uri
from pipeline.storage import parquet
from pipeline.storage.files import PathLike
from pipeline.storage.lease import exclusive
from pipeline.workflows.places import lasting_folder, whole_output
from pipeline.yolov1.files import safe_name

_IMAGES_AT_ONCE = 2048


def evaluate(
    predictions: PathLike,
    output: PathLike,
    *,
    labels: PathLike,
    iou: float = MATCH_IOU,
    class_names: Mapping[str, str] | None = None,
    progress: Progress = SILENT,
) -> Run:
    """Write `matches`, `ap`, `ap_history` and `runs`. `iou` applies to the two VOC protocols.

    `class_names` maps names in the labels to predicted classes.
    """
    if not 0 < iou <= 1:
        raise UsageError(f"--iou is {iou:g}. It must be above 0 and at most 1.")
    folder, source = lasting_folder(output), storage.resolve(predictions)
    if Output.is_at(folder):
        raise UsageError(f"{output} is an OUTPUT of `lookonce detect`. Give a folder of its own.")
    refuse_foreign_files(folder, ())
    settings = {"predictions": source, "labels": storage.resolve(labels), "iou": iou}
    run = Run(command="evaluate", output=folder, settings=settings)
    named = read_named_labels(labels, skip=folder)
    if Output.is_at(source):
        saved = saved_predictions(whole_output(source))
    else:
        saved = read_predictions(predictions, named)
    name = safe_name(without_suffix(storage.name_of(source)))
    _, _, score, boxes = saved.columns()
    run.model = saved.model or f"{name}-{content_hash(score.tobytes() + boxes.tobytes())[:12]}"

    aligned = align(saved, named, str(labels))
    if any(truth.model_labelled for truth in aligned.truths):
        raise own_labels_refused(f"The labels in {labels}")
    run.notes += _notes(saved, named, aligned)
    classes, class_places, truths = _match_classes(saved, named, aligned, class_names, run.notes)
    images = aligned.images
    place_of = {name: place for place, name in enumerate(images)}
    image_places = np.array([place_of.get(name, -1) for name in saved.images], np.int32)
    image_numbers, class_numbers, score, boxes = saved.columns()
    image, class_place = image_places[image_numbers], class_places[class_numbers]
    predicted = Predicted(image, class_place, score, boxes)

    with exclusive(folder, progress):
        rows = _write_matches(run, predicted, images, truths, classes, iou)
        floor = float(score.min()) if len(score) else 0
        run.ap = ap_table(rank(rows, classes, len(images)), run.model, floor, iou)
        parquet.write_table(ap_uri(folder), run.ap)
        run.tally.images = run.tally.labelled = len(images)
        run.tally.boxes.update(
            dict(zip(classes, np.bincount(class_place[image >= 0]).tolist(), strict=False))
        )
        run.tally.score_sum = float(score[image >= 0].sum())
        if len(score) and run.mean_ap() == 0:
            run.notes.append("No box found its object. Check the predictions' units and names.")
        run.record()
    return run


def _match_classes(
    saved: SavedPredictions,
    named: NamedLabels,
    aligned: Aligned,
    class_names: Mapping[str, str] | None,
    notes: list[str],
) -> tuple[tuple[str, ...], Array, list[Truth]]:
    """Every class; the place among them of each of `saved.classes`; and the labels, renamed."""
    predicted, note = name_classes(saved, named, aligned)
    notes += filter(None, [note])
    drawn = (found.class_name for truth in aligned.truths for found in truth.objects)
    written = list(dict.fromkeys([*named.categories.values(), *drawn]))
    names = ClassNames.of(predicted, class_names if predicted else None)
    true_classes = [names.name_of(name) for name in written]
    shared = set(map(class_key, predicted)) & set(map(class_key, true_classes))
    if predicted and true_classes and not shared:
        raise UsageError(
            f"No predicted class ({first_few(predicted)}) is among those of the labels "
            f"({first_few(true_classes)}). Pair their names with --class-names NAME=CLASS."
        )
    classes = tuple(sorted(distinct_classes([*true_classes, *predicted])))
    position = {class_key(name): index for index, name in enumerate(classes)}
    places = np.array([position[class_key(name)] for name in predicted], np.int32)
    truths = aligned.truths if true_classes == written else list(map(names.rename, aligned.truths))
    return classes, places, truths


def _notes(saved: SavedPredictions, named: NamedLabels, aligned: Aligned) -> Iterator[str]:
    account = LabelAccount()
    account.add(named.account)
    account.add(aligned.account)
    named.index.tally(account.named_fitted, account.named_outranked, account)
    unpredicted = account.notes.pop(Note.STRAY, 0)
    yield account.summary()
    yield from account.remarks()
    if unpredicted:
        fate = "were left out" if saved.geometries else "count as missed"
        yield (
            f"The predictions say nothing of {counted(unpredicted, 'labelled image')}, whose "
            f"objects {fate}: {first_few(account.examples[Note.STRAY], 3)}."
        )
    scored = set(aligned.images)
    if unlabelled := [name for name in saved.images if name not in scored]:
        images = counted(len(unlabelled), "image")
        yield f"Left out {images} without labels: {first_few(unlabelled, 3)}."
    if aligned.in_fractions:
        yield "No file states the images' sizes, so `matches` has its boxes in fractions of them."
    if saved.cut_off:
        yield (
            f"{counted(saved.cut_off, 'image')} had boxes saved only down to --min-score, which "
            "lowers AP. For the full figure, run `lookonce detect` with --labels."
        )


def _write_matches(
    run: Run,
    predicted: Predicted,
    images: Sequence[str],
    truths: Sequence[Truth],
    classes: Sequence[str],
    iou: float,
) -> MatchRows:
    order = np.argsort(predicted.image, kind="stable")
    numbers = predicted.image[order]
    parts = [MatchRows.of(MATCHES.empty_table(), [], classes)]
    with parquet.table_writer(f"{run.output}/matches/matches.parquet", MATCHES) as writer:
        for first in range(0, len(images), _IMAGES_AT_ONCE):
            these = slice(first, first + _IMAGES_AT_ONCE)
            own = predicted.take(order[slice(*np.searchsorted(numbers, [these.start, these.stop]))])
            own = own._replace(image=own.image - first)
            matches = match_table(
                images[these], own, truths[these], classes, min_iou=iou, model=run.model, run=run.id
            )
            writer.write_table(matches)
            rows = MatchRows.of(matches, images[these], classes)
            parts.append(rows._replace(image=rows.image + first))
    return MatchRows.join(parts)
