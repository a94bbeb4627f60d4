"""Deciding, image by image, what a revision can keep of the rows that OUTPUT already holds."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import pyarrow as pa

from pipeline.core.classes import ClassNames
from pipeline.core.pictures import Geometry
from pipeline.core.records import Prediction, Sample
from pipeline.labelling.planning import Policy
from pipeline.results import Unit
from pipeline.results.earlier import EarlierImage, EarlierRows
from pipeline.results.rows import RowSettings, Tally, unit_tables
from pipeline.results.staging import SCORE_TABLES
from pipeline.results.tables import IMAGES, UNIT_TABLES

_SCORE_COLUMNS = ("has_labels", "label_id", "remarks")


@dataclass
class Triage:
    to_label: list[Sample] = field(default_factory=list)  # their labels already renamed
    #: By earlier unit: the images whose boxes stay, those to score again, and unscorable sources.
    kept: dict[Unit, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    to_rescore: dict[Unit, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    unscored: dict[Unit, set[str]] = field(default_factory=lambda: defaultdict(set))
    remarks: Counter[str] = field(default_factory=Counter)


def triage(
    samples: Sequence[Sample],
    earlier: Mapping[str, EarlierImage],
    policy: Policy,
    names_for: Callable[[str], ClassNames],
    labels_are_named: bool,
) -> Triage:
    """The network runs only on new bytes, for another model, or for boxes that were not kept."""
    result, names = Triage(), names_for(policy.model)
    for sample in samples:
        before = earlier.get(sample.image)
        if before and before.is_whole and before.row["status"] == "ok" and _has_vanished(sample):
            result.kept[before.unit].append(sample)
            continue
        if (
            before is None
            or before.row["content_hash"] != sample.hash
            or _fault_differs(sample, before)
        ):
            result.to_label.append(with_class_names(sample, names))
            continue
        unit, failed = before.unit, before.row["status"] != "ok"
        if not before.is_whole or not policy.accepts(unit) or (failed and policy.retry_errors):
            result.to_label.append(_with_earlier_truth(sample, before, names, result.remarks))
            continue

        scored = with_class_names(sample, names_for(unit.model))
        if failed or not _needs_scoring(scored, before, labels_are_named):
            pass
        elif before.has_low_boxes or not sample.truth:
            result.to_rescore[unit].append(scored)
        elif policy.made(unit):
            result.to_label.append(scored)
            continue
        else:
            result.unscored[unit].add(sample.source)
            result.remarks[
                "new labels were not scored, because an earlier model's low-scoring boxes were "
                "not kept; --relabel scores them"
            ] += 1
        result.kept[unit].append(sample)
    return result


def rescore(
    samples: Sequence[Sample],
    earlier: Mapping[str, EarlierImage],
    rows: EarlierRows,
    settings: RowSettings,
) -> tuple[dict[str, pa.Table], Tally]:
    """New scores for images of one unit. `settings` describes the model that made its boxes."""
    before = [earlier[sample.image] for sample in samples]
    predictions = [
        Prediction(Geometry(*(image.row[name] for name in Geometry._fields)), detections)
        for image, detections in zip(before, rows.detections(before, settings.classes), strict=True)
    ]
    tables, tally = unit_tables(samples, predictions, settings, datetime.now(UTC))
    scores = tables["images"].select(_SCORE_COLUMNS).to_pylist()
    tables["images"] = pa.Table.from_pylist(
        [image.row | new for image, new in zip(before, scores, strict=True)], IMAGES
    )
    return (
        {name: tables.get(name, UNIT_TABLES[name].empty_table()) for name in SCORE_TABLES},
        Tally(
            rescored=tally.labelled, unknown_classes=tally.unknown_classes, remarks=tally.remarks
        ),
    )


def with_class_names(sample: Sample, names: ClassNames) -> Sample:
    return replace(sample, truth=names.rename(sample.truth)) if sample.truth else sample


def _has_vanished(sample: Sample) -> bool:
    """A URL that is gone keeps its rows, as a file does."""
    return sample.is_missing and sample.image == sample.source


def _fault_differs(sample: Sample, before: EarlierImage) -> bool:
    """Images that were never read all have the same hash."""
    return sample.fault not in (None, before.row["error"])


def _needs_scoring(sample: Sample, before: EarlierImage, labels_are_named: bool) -> bool:
    row = before.row
    if not sample.truth:
        # It gives up its claim to a contested label once that no longer fits it.
        return labels_are_named and row["label_id"] is not None and not row["has_labels"]
    truth, _ = sample.truth.fitted(Geometry(*(row[name] for name in Geometry._fields)))
    same_objects = before.truth is not None and before.truth.objects == truth.objects
    return not same_objects or row["label_id"] != sample.label_id


def _with_earlier_truth(
    sample: Sample, before: EarlierImage, names: ClassNames, remarks: Counter[str]
) -> Sample:
    """Labels that this run is not shown still hold for the same picture."""
    if sample.truth or not before.row["has_labels"]:
        return with_class_names(sample, names)
    if not before.truth:
        remarks["an image's earlier labels are not in OUTPUT; give --labels to score it"] += 1
    sample = replace(sample, truth=before.truth, label_id=before.row["label_id"])
    return with_class_names(sample, names.again())
