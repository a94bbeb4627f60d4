"""What a student learns from a teacher's scored boxes, decided without any labels."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipeline.core import boxes as box
from pipeline.core.boxes import Array
from pipeline.core.classes import ClassNames
from pipeline.core.errors import ImageError
from pipeline.core.names import class_key
from pipeline.core.pictures import open_image
from pipeline.core.records import Sample, TrueObject, Truth
from pipeline.results.reading import LabelledImage
from pipeline.training.sampling import has_labels

LEAST_SCORE = 0.02  # the teacher's boxes are kept down to this
FOUND_SCORE = 0.2  # `detect` shows no box below this by default
_SURE_SCORE = 0.5  # or a teacher that makes no mistakes would have its objects split in two
_EVEN_SHARE = 0.8  # of the cut: a box with this score is as often right as wrong
_LEAST_CERTAINTY = 0.11
_SAME_OBJECT_IOU = 0.7
_PART_SHARE = 0.8


def choose_cuts(images: Sequence[LabelledImage]) -> dict[str, float]:
    """For each class that the teacher found, the score between its objects and its noise."""
    scores: dict[str, list[float]] = {}
    for image in images:
        for label, score in zip(image.labels, image.scores, strict=True):
            scores.setdefault(label, []).append(score)
    found = {label: np.array(own) for label, own in scores.items() if max(own) >= FOUND_SCORE}
    return {label: min(max(FOUND_SCORE, _valley(own)), _SURE_SCORE) for label, own in found.items()}


def certainty_of(score: float, cut: float) -> float:
    """Roughly how often such a box is right: two times in three at the cut."""
    return score**3 / (score**3 + (_EVEN_SHARE * cut) ** 3)


def _valley(scores: Array) -> float:
    """Otsu's threshold: the split that leaves the two sides as far apart as can be."""
    ranked = np.sort(np.append(scores, LEAST_SCORE))
    below = np.arange(1, len(ranked))
    above, sums = len(ranked) - below, ranked.cumsum()[:-1]
    apart = below * above * ((ranked.sum() - sums) / above - sums / below) ** 2
    return float(ranked[apart.argmax() : apart.argmax() + 2].mean())


def taught_objects(image: LabelledImage, cuts: Mapping[str, float]) -> Iterator[TrueObject]:
    """Best first. A box that has several names is learnt under its best one."""
    taken: list[tuple[str, Array]] = []
    for n in np.argsort(np.negative(image.scores), kind="stable"):
        label, score, corners = image.labels[n], image.scores[n], image.boxes[n]
        certainty = certainty_of(score, cuts[label]) if label in cuts else 0
        if certainty < _LEAST_CERTAINTY:
            continue
        if (box.iou(box.as_boxes([b for _, b in taken]), corners) > _SAME_OBJECT_IOU).any():
            continue
        if is_sure := score >= cuts[label]:
            taken.append((label, corners))
        elif _is_part(corners, box.as_boxes([b for name, b in taken if name == label])):
            continue
        # As a difficult object, a doubtful box counts neither for nor against the student.
        yield TrueObject(label, corners.tolist(), difficult=not is_sure, certainty=certainty)


def _is_part(corners: Array, objects: Array) -> bool:
    """A weak box inside a sure one is nearly always a head or a limb, and so is no object."""
    return bool((box.intersection(objects, corners) > _PART_SHARE * box.area(corners)).any())


@dataclass(frozen=True)
class Lessons:
    """The labels that a student is given, by image."""

    classes: tuple[str, ...]
    objects: Mapping[str, tuple[TrueObject, ...]]
    names: ClassNames
    labelled: frozenset[str]  # the classes that people have labelled, by `class_key`

    @classmethod
    def of(
        cls,
        images: Iterable[LabelledImage],
        cuts: Mapping[str, float],
        classes: Sequence[str],
        label_names: Collection[str],
    ) -> "Lessons":
        """`label_names` are all the names in people's labels."""
        names = ClassNames.of(classes)
        labelled = frozenset(class_key(names.name_of(name)) for name in label_names)
        objects = {image.row["image"]: tuple(taught_objects(image, cuts)) for image in images}
        return cls(tuple(classes), objects, names, labelled)

    def given_to(self, sample: Sample) -> Sample:
        """People's labels win. The teacher adds to them only classes that nobody has labelled."""
        taught = self.objects[sample.image]
        if not (sample.truth and has_labels(sample)):
            return replace(sample, truth=Truth(taught))
        try:
            truth, _ = sample.truth.fitted(open_image(sample.data)[1])
        except ImageError:
            return sample
        keys = set(map(class_key, self.classes))
        drawn = [o for o in self.names.rename(truth).objects if class_key(o.class_name) in keys]
        if truth.objects:  # empty labels say that there is nothing at all
            drawn += [o for o in taught if class_key(o.class_name) not in self.labelled]
        return replace(sample, truth=Truth(tuple(drawn)))
