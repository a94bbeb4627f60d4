"""The one pass over the input that tells which images can be learnt from."""

from collections import Counter
from itertools import compress

from pipeline.annotations.account import LabelAccount
from pipeline.annotations.named import NamedLabels
from pipeline.core import boxes as box
from pipeline.core.digest import content_hash
from pipeline.core.errors import ImageError, UsageError
from pipeline.core.pictures import open_image
from pipeline.core.provenance import original_hash
from pipeline.core.records import Sample
from pipeline.inputs.slices import read_samples
from pipeline.storage import name_of
from pipeline.training.dataset import Group, Record, by_class
from pipeline.training.examples import has_area
from pipeline.training.lessons import Lessons
from pipeline.training.tiles import tiles_of
from pipeline.yolov1.assignment import LIKELY


def survey(
    numbered: tuple[int, Group],
    labels: NamedLabels | None,
    accept_model_labels: bool,
    lessons: Lessons | None = None,
    tile: int = 0,
) -> tuple[list[Record], Counter[str], LabelAccount]:
    """The usable images of one group, a count of what was left out, and its label files' fate."""
    number, group = numbered
    records: list[Record] = []
    remarks: Counter[str] = Counter()
    account = LabelAccount()
    for sample in read_samples(group, labels, account, lessons.objects if lessons else ()):
        if lessons:
            if sample.image not in lessons.objects:
                continue
            sample = lessons.given_to(sample)
        if sample.truth is None:
            remarks["an image without labels was left out"] += 1
            continue
        if sample.truth.model_labelled and not accept_model_labels:
            raise UsageError(
                f"The labels of {sample.image} are an unreviewed lookonce export. "
                "Have them corrected, or train on them as they are with --accept-model-labels."
            )
        try:
            _, geometry = sample.picture.decode(at_least=1)
        except ImageError:
            remarks["an unreadable image was left out"] += 1
            continue
        truth, adjustments = sample.truth.fitted(geometry)
        remarks.update(adjustments)
        remarks["a box without area was left out"] += int((~has_area(truth.boxes)).sum())
        whole = _record(number, sample, original_hash(sample.data), taught=lessons is not None)
        tiles = (
            _record(number, piece, whole.original, whole.model_labelled)._replace(part=part)
            for part, piece in enumerate(tiles_of(sample, tile) if tile else (), 1)
        )
        records.append(whole._replace(tiles=tuple(tiles)))
    return records, +remarks, account


def _record(group: int, sample: Sample, original: str, taught: bool) -> Record:
    assert sample.truth is not None
    _, geometry = open_image(sample.data)
    truth, _ = sample.truth.fitted(geometry)
    sides = (box.area(truth.boxes) / (geometry.width * geometry.height)) ** 0.5
    learnt = [
        (found.class_name, float(side))
        for found, side in compress(zip(truth.objects, sides, strict=True), has_area(truth.boxes))
        if not found.crowd and found.certainty >= LIKELY
    ]
    return Record(
        group=group,
        image=sample.image,
        hash=content_hash(sample.data),
        original=original,
        labels_version=truth.version,
        label_id=sample.label_id,
        sizes=by_class(learnt),
        side=max(geometry.width, geometry.height),
        model_labelled=truth.model_labelled or taught,
        video=name_of(sample.source) if sample.frame else "",
    )
