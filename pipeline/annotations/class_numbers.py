"""The names behind predicted classes that are only numbers.

Tools count from 0 or from 1, by a class list or by COCO's ids, and their files do not say which.
So each way that has a name for every number is checked against the objects that the boxes lie on.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pipeline.annotations.alignment import Aligned
from pipeline.annotations.candidates import LabelFile
from pipeline.annotations.coco import in_order
from pipeline.annotations.named import NamedLabels
from pipeline.annotations.saved import SavedPredictions
from pipeline.core import boxes as box
from pipeline.core.classes import find_class
from pipeline.core.errors import UsageError
from pipeline.core.names import first_few

Numbering = Mapping[str, str]

_IMAGES_CHECKED = 500
_ENOUGH_OBJECTS = 3
_REMEDY = "Put the model's data.yaml or classes.txt beside the predictions."


def name_classes(
    saved: SavedPredictions, named: NamedLabels, aligned: Aligned
) -> tuple[list[str], str | None]:
    """A name for each of `saved.classes`, and a sentence that says how numbers were read."""
    numbers = list(saved.classes)
    true_classes = {found.class_name for truth in aligned.truths for found in truth.objects}
    if not numbers or not all(number.isdigit() for number in numbers):
        return numbers, None
    ways = [way for way in _numberings(saved, named) if way.keys() >= set(numbers)]
    if true_classes and all(name.isdigit() for name in true_classes):
        ways.insert(bool(saved.class_list), {number: number for number in numbers})
    if not ways:
        raise UsageError(
            f"The predicted classes are numbers ({first_few(sorted(numbers, key=in_order))}), "
            f"and the labels have no name for each of them. {_REMEDY}"
        )
    seen = _classes_under_boxes(saved, aligned)

    def agreement(way: Numbering) -> int:
        return sum(n for (number, name), n in seen.items() if find_class(name, [way[number]]))

    best = max(ways, key=agreement)
    way = best if agreement(best) > 2 * agreement(ways[0]) else ways[0]
    read_as = first_few(f"{number} as {way[number]}" for number in sorted(numbers, key=in_order))
    if all(way[number] == number for number in numbers):
        return numbers, None
    disagrees = seen.total() >= _ENOUGH_OBJECTS and 4 * agreement(way) < seen.total()
    if disagrees and not saved.class_list:
        raise UsageError(
            f"The predicted classes are numbers. Read by the labels' own ({read_as}), they "
            f"disagree with most objects under the boxes. {_REMEDY}"
        )
    return [way[number] for number in numbers], f"Read the predicted class numbers: {read_as}."


def _numberings(saved: SavedPredictions, named: NamedLabels) -> Iterator[Numbering]:
    """Likeliest first."""
    files = (candidate.label for candidate in named.index.candidates)
    of_labels = next((f.classes.names for f in files if isinstance(f, LabelFile) and f.classes), {})
    in_order_of_id = [named.categories[key] for key in sorted(named.categories, key=in_order)]
    lists = [saved.class_list] if saved.class_list else [of_labels, dict(enumerate(in_order_of_id))]
    for first in (saved.counts_from, 1 - saved.counts_from):
        for names in lists:
            yield {str(index + first): name for index, name in names.items()}
        yield named.categories


def _classes_under_boxes(saved: SavedPredictions, aligned: Aligned) -> Counter[tuple[str, str]]:
    """How often each number is that of the best-scoring box on an object of each class."""
    image_numbers, class_numbers, scores, boxes = saved.columns()
    order = np.lexsort((-scores, image_numbers))
    starts = np.searchsorted(image_numbers[order], np.arange(len(saved.images) + 1))
    numbers: Sequence[str] = list(saved.classes)
    seen: Counter[tuple[str, str]] = Counter()
    step = max(1, len(aligned.images) // _IMAGES_CHECKED)
    for image, truth in zip(aligned.images[::step], aligned.truths[::step], strict=True):
        if (at := saved.images.get(image)) is not None:
            own = order[starts[at] : starts[at + 1]]
            for found, true_box in zip(truth.objects, truth.boxes, strict=True):
                for row in own[box.iou(boxes[own], true_box) >= 0.5][:1]:
                    seen[numbers[class_numbers[row]], found.class_name] += 1
    return seen
