"""Where two models' boxes on the same images differ. Neither is taken for the truth."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.metrics.matching import Actual, Outcome, Predicted, match_voc


class ClassAgreement(NamedTuple):
    shared: int
    only_first: int
    only_second: int


class Disputed(NamedTuple):
    image: str
    only_first: list[tuple[str, float]]  # each box's class and score, best first
    only_second: list[tuple[str, float]]


@dataclass(frozen=True)
class Agreement:
    classes: dict[str, ClassAgreement]  # those with any box, the most disputed first
    images: list[Disputed]  # the most disputed, by the summed scores of their unshared boxes


def agreement_of(
    first: Predicted, second: Predicted, images: Sequence[str], classes: Sequence[str], most: int
) -> Agreement:
    """Two boxes are shared if they have one class and overlap as a correct detection must."""
    no = np.zeros(len(second.label), bool)
    matching = match_voc(first, Actual(second.image, second.label, second.boxes, no, no))
    shared, taken = matching.outcome == Outcome.CORRECT, no.copy()
    taken[matching.truth[shared]] = True
    lone = first.take(~shared), second.take(~taken)

    counts = (
        np.bincount(rows.label, minlength=len(classes)) for rows in (first.take(shared), *lone)
    )
    by_class = zip(classes, np.column_stack(list(counts)).tolist(), strict=True)
    doubt = sum(np.bincount(rows.image, rows.score, len(images)) for rows in lone)
    worst = np.argsort(-doubt, kind="stable")[: min(most, np.count_nonzero(doubt))]

    def boxes_on(image: int, rows: Predicted) -> list[tuple[str, float]]:
        own = rows.take(rows.image == image)
        return [(classes[own.label[row]], float(own.score[row])) for row in np.argsort(-own.score)]

    return Agreement(
        {
            name: ClassAgreement(*own)
            for name, own in sorted(by_class, key=lambda item: -sum(item[1][1:]))
            if any(own)
        },
        [Disputed(images[n], boxes_on(n, lone[0]), boxes_on(n, lone[1])) for n in worst],
    )
