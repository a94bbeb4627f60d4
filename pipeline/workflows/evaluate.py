"""`lookonce evaluate`: score saved predictions from labels alone."""

from collections.abc import Sequence

import numpy as np

from pipeline import storage
from pipeline.annotations.discovery import read_label
from pipeline.annotations.named import NamedLabels, read_named_labels
from pipeline.annotations.paths import anchor_of
from pipeline.annotations.predictions import SavedPredictions, read_predictions
from pipeline.core.digest import content_hash
from pipeline.core.errors import UsageError
from pipeline.core.kinds import as_path, without_image_suffix, without_suffix
from pipeline.core.names import class_key, counted, distinct_classes, first_few
from pipeline.core.progress import SILENT, Progress
from pipeline.core.records import Truth
from pipeline.core.threads import threaded_map
from pipeline.labelling.labeller import own_labels_refused
from pipeline.metrics.ap import ap_table
from pipeline.metrics.matches import match_table
from pipeline.metrics.matching import MATCH_IOU, Predicted
from pipeline.metrics.ranking import MatchRows, rank
from pipeline.metrics.tables import MATCHES
from pipeline.results.ledger import Ledger
from pipeline.results.predictions import is_output, saved_predictions
from pipeline.results.runs import Run
from pipeline.results.scoring import ap_uri
from pipeline.storage import parquet
from pipeline.storage.files import PathLike
from pipeline.storage.lease import exclusive
from pipeline.workflows.places import lasting_folder
from pipeline.yolov1.files import safe_name

_IMAGES_AT_ONCE = 2048


def evaluate(
    predictions: PathLike,
    output: PathLike,
    *,
    labels: PathLike,
    iou: float = MATCH_IOU,
    progress: Progress = SILENT,
) -> Run:
    """Write `matches`, `ap`, `ap_history` and `runs`. `iou` applies to the two VOC protocols."""
    if not 0 < iou <= 1:
        raise UsageError(f"--iou is {iou:g}. It must be above 0 and at most 1.")
    folder, source = lasting_folder(output), storage.resolve(predictions)
    if Ledger(folder).exists:
        raise UsageError(f"{output} is an OUTPUT of `lookonce detect`. Give a folder of its own.")
    settings = {"predictions": source, "labels": storage.resolve(labels), "iou": iou}
    run = Run(command="evaluate", output=folder, settings=settings)
    named = read_named_labels(labels, skip=folder)
    saved = saved_predictions(source) if is_output(source) else read_predictions(predictions, named)
    images, truths, number_of = _labelled_images(saved, named, str(labels))

    image, label, score, boxes = saved.columns()
    name = safe_name(without_suffix(storage.name_of(source)))
    run.model = saved.model or f"{name}-{content_hash(score.tobytes() + boxes.tobytes())[:12]}"
    true_classes = (found.class_name for truth in truths for found in truth.objects)
    classes = tuple(
        sorted(distinct_classes([*named.categories.values(), *true_classes, *saved.classes]))
    )
    position = {class_key(name): index for index, name in enumerate(classes)}
    image = np.array([number_of.get(name, -1) for name in saved.images], np.int32)[image]
    label = np.array([position[class_key(name)] for name in saved.classes], np.int32)[label]
    predicted = Predicted(image, label, score, boxes)
    if unlabelled := [name for name in saved.images if name not in number_of]:
        run.notes.append(
            f"Left out {counted(len(unlabelled), 'image')} without labels: "
            f"{first_few(unlabelled, 3)}."
        )
    if saved.cut_off:
        run.notes.append(
            f"{counted(saved.cut_off, 'image')} had boxes saved only down to --min-score, which "
            "lowers AP. For the full figure, run `lookonce detect` with --labels."
        )

    with exclusive(folder, progress):
        rows = _write_matches(run, predicted, images, truths, classes, iou)
        floor = float(score.min()) if len(score) else 0
        run.ap = ap_table(rank(rows, classes, len(images)), run.model, floor, iou)
        parquet.write_table(ap_uri(folder), run.ap)
        run.tally.images = run.tally.labelled = len(images)
        run.tally.boxes.update(
            dict(zip(classes, np.bincount(label[image >= 0]).tolist(), strict=False))
        )
        run.tally.score_sum = float(score[image >= 0].sum())
        run.record()
    return run


def _labelled_images(
    saved: SavedPredictions, named: NamedLabels, where: str
) -> tuple[list[str], list[Truth], dict[str, int]]:
    """Names and labels of the images to score, and each predicted image's place among them."""
    candidates = named.index.candidates
    paths = {name: as_path(name) for name in saved.images}
    paired = named.index.pair({path: storage.name_of(path) for path in paths.values()})
    if saved.images and not paired:
        raise UsageError(
            f"No label in {where} is named like a predicted image, such as "
            f"{next(iter(saved.images))}. "
            "Check that the two belong together."
        )
    name_at = {paired[path]: name for name, path in paths.items() if path in paired}
    # An image that was given no box is in no results file, but its objects are still missed.
    chosen = {anchor_of(candidates[index].targets[0]) for index in name_at}
    for index, candidate in enumerate(candidates) if not saved.geometries else ():
        if (anchor := anchor_of(candidate.targets[0])) not in chosen:
            chosen.add(anchor)
            name_at[index] = without_image_suffix(candidate.targets[0])

    images, truths = [], []
    order = sorted(name_at)
    for index, truth in zip(
        order, threaded_map(read_label, (candidates[i].label for i in order)), strict=True
    ):
        if truth is None:
            continue
        if truth.model_labelled:
            raise own_labels_refused(f"The labels in {where}")
        if geometry := saved.geometries.get(name_at[index]):
            truth, _ = truth.fitted(geometry)
        elif truth.normalised:
            raise UsageError(
                f"The labels in {where} are fractions of images whose sizes are unknown. "
                "Give COCO or VOC labels, or a lookonce OUTPUT as PREDICTIONS."
            )
        images.append(name_at[index])
        truths.append(truth)
    return images, truths, {name: number for number, name in enumerate(images)}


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
