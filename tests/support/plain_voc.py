"""VOC scoring as it is usually written: one detection at a time. A reference and a peer."""

import numpy as np


def plain_voc_ap(predicted, truths, classes):
    """[classes, (11-point AP, all-point AP)]"""
    return [
        _one_class(predicted.take(predicted.label == n), truths, c) for n, c in enumerate(classes)
    ]


def _one_class(predicted, truths, name):
    objects = [[o for o in truth.objects if o.class_name == name] for truth in truths]
    boxes = [np.array([o.box for o in listed]) for listed in objects]
    total = sum(not o.difficult for listed in objects for o in listed)
    taken, hits = set(), []
    for row in np.lexsort((predicted.image, -predicted.score)):
        image, mine = predicted.image[row], predicted.boxes[row]
        theirs, hit = boxes[image], False
        if len(theirs):
            sides = np.minimum(theirs[:, 2:], mine[2:]) - np.maximum(theirs[:, :2], mine[:2])
            shared = np.maximum(sides, 0).prod(1)
            areas = (theirs[:, 2:] - theirs[:, :2]).prod(1) + (mine[2:] - mine[:2]).prod()
            overlaps = shared / (areas - shared)
            best = overlaps.argmax()
            if overlaps[best] >= 0.5:
                if objects[image][best].difficult:
                    continue
                hit = (image, best) not in taken
                taken.add((image, best))
        hits.append(hit)
    if not total:
        return np.nan, np.nan
    found = np.cumsum(hits)
    precision = found / np.arange(1, len(hits) + 1)
    eleven = np.mean([precision[found / total >= n / 10].max(initial=0) for n in range(11)])
    return eleven, np.maximum.accumulate(precision[::-1])[::-1] @ np.array(hits) / total
