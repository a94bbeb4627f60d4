"""COCO's matching at its ten IoU thresholds, done by pycocotools.

Its evaluator is asked about one image and class at a time, and only where a match is possible.
That lets workers match their own images, and leaves just the global ranking for the end.
"""

import numpy as np

from pipeline.core import boxes as box
from pipeline.core.boxes import Array
from pipeline.metrics.matching import Actual, Predicted, group_of, may_match

THRESHOLDS = 10  # 0.50, 0.55, ... 0.95
MAX_PER_IMAGE_AND_CLASS = 100
_BITS = 1 << np.arange(THRESHOLDS)


def match_coco(predicted: Predicted, actual: Actual) -> tuple[Array, Array]:
    """Two bit masks per prediction, with bit 0 for IoU 0.5: is it a hit, and is it ignored."""
    from pycocotools.cocoeval import COCOeval

    groups, true_groups = group_of(predicted), group_of(actual)
    hits, ignored = np.zeros((2, len(groups)), np.int16)
    order = np.lexsort((-predicted.score, groups))
    rank = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    ignored[order[rank >= MAX_PER_IMAGE_AND_CLASS]] = _BITS.sum()
    order = order[(rank < MAX_PER_IMAGE_AND_CLASS) & may_match(predicted, actual)[order]]

    evaluator = COCOeval(iouType="bbox")
    asked = set(groups[order].tolist())
    true_xywh, counted = box.to_xywh(actual.boxes).tolist(), actual.counted
    for row, (group, xywh) in enumerate(zip(true_groups.tolist(), true_xywh, strict=True)):
        if group in asked:
            flags = {"iscrowd": actual.crowd[row], "ignore": not counted[row]}
            evaluator._gts[group, 0].append({"id": row + 1, "bbox": xywh, "area": 1, **flags})
    for row, xywh in zip(order.tolist(), box.to_xywh(predicted.boxes[order]).tolist(), strict=True):
        found = {"id": row + 1, "bbox": xywh, "area": 1, "score": predicted.score[row]}
        evaluator._dts[int(groups[row]), 0].append(found)

    for group in asked:
        evaluator.ious = {(group, 0): evaluator.computeIoU(group, 0)}
        result = evaluator.evaluateImg(group, 0, [0, 2], MAX_PER_IMAGE_AND_CLASS)
        rows = np.array(result["dtIds"]) - 1
        hits[rows] = _BITS @ ((result["dtMatches"] > 0) & ~result["dtIgnore"])
        ignored[rows] = _BITS @ result["dtIgnore"]
    return hits, ignored


def unpack(masks: Array) -> Array:
    """Bit masks [P] as flags [THRESHOLDS, P]."""
    return (masks & _BITS[:, None]) > 0
