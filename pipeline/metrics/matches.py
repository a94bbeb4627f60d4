"""The `matches` table: a row per prediction on a labelled image, and per missed object."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from pipeline.core.boxes import Array
from pipeline.core.records import Truth
from pipeline.metrics.coco import match_coco
from pipeline.metrics.matching import (
    MATCH_IOU,
    Actual,
    Outcome,
    Predicted,
    explain_misses,
    match_voc,
)
from pipeline.metrics.tables import MATCHES
from pipeline.storage import parquet

OUTCOMES = pa.array([outcome.text for outcome in Outcome])


def match_table(
    images: Sequence[str],
    predicted: Predicted,
    truths: Sequence[Truth],
    classes: Sequence[str],
    *,
    min_iou: float = MATCH_IOU,
    model: str = "",
    run: str = "",
) -> pa.Table:
    """Match predictions, whose image numbers index `images` and `truths`."""
    if not images:
        return MATCHES.empty_table()
    actual = Actual.of(truths, classes)
    matching = explain_misses(match_voc(predicted, actual, min_iou), predicted, actual)
    coco_hits, coco_ignored = match_coco(predicted, actual)
    unfound = actual.counted
    unfound[matching.truth[matching.outcome == Outcome.CORRECT]] = False
    missed = np.flatnonzero(unfound)

    def then_null(values: Array) -> pa.ChunkedArray:
        column = pa.array(values)
        return pa.chunked_array([column, pa.nulls(len(missed), column.type)])

    written = (found.class_name for truth in truths for found in truth.objects)
    true_labels = [
        classes[n] if n >= 0 else name for n, name in zip(actual.label, written, strict=True)
    ]
    truth_rows = np.concatenate([matching.truth, missed])
    columns = {
        "image": pa.array(images).take(np.concatenate([predicted.image, actual.image[missed]])),
        "label": pa.array(classes, pa.string()).take(
            np.concatenate([predicted.label, actual.label[missed]])
        ),
        "score": then_null(predicted.score),
        "outcome": OUTCOMES.take(np.append(matching.outcome, np.full(len(missed), Outcome.MISSED))),
        **parquet.box_columns(np.concatenate([predicted.boxes, actual.boxes[missed]])),
        "iou": then_null(matching.iou.astype(np.float32)),
        "true_label": pa.array(true_labels, pa.string()).take(
            pa.array(truth_rows, mask=truth_rows < 0)
        ),
        "coco_hits": then_null(coco_hits),
        "coco_ignored": then_null(coco_ignored),
    }
    return parquet.build(MATCHES, columns, model=model, run=run)
