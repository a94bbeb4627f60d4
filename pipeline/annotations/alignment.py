"""Lining saved predictions up with labels: the same images, in the same units."""

from dataclasses import dataclass, field

import numpy as np

from pipeline.annotations.account import LabelAccount
from pipeline.annotations.candidates import read_label
from pipeline.annotations.named import NamedLabels
from pipeline.annotations.paths import anchor_of
from pipeline.annotations.saved import SavedPredictions
from pipeline.core import boxes as box
from pipeline.core.errors import UsageError
from pipeline.core.kinds import as_path, without_image_suffix
from pipeline.core.records import Truth
from pipeline.core.threads import threaded_map
from pipeline.storage import name_of


@dataclass
class Aligned:
    """The images to score."""

    images: list[str] = field(default_factory=list)
    truths: list[Truth] = field(default_factory=list)
    account: LabelAccount = field(default_factory=LabelAccount)
    in_fractions: bool = False  # some boxes stay in 0-1, for want of their image's size


def align(saved: SavedPredictions, named: NamedLabels, where: str) -> Aligned:
    """Pair predicted images with the labels in `where`, and scale `saved` to their pixels."""
    _refuse_tiny_boxes(saved)
    candidates, aligned = named.index.candidates, Aligned()
    name_at = _pair(saved, named, where, aligned.account)
    # An image that was given no box is in no results file, but its objects are still missed.
    chosen = {anchor_of(candidates[index].targets[0]) for index in name_at}
    for index, candidate in enumerate(candidates) if not saved.geometries else ():
        if (anchor := anchor_of(candidate.targets[0])) not in chosen:
            chosen.add(anchor)
            name_at[index] = without_image_suffix(candidate.targets[0])

    def read(index: int) -> tuple[int, Truth | None, LabelAccount]:
        account = LabelAccount()
        return index, read_label(candidates[index].label, account), account

    scales = np.ones((len(saved.images), 4))
    for index, truth, account in threaded_map(read, sorted(name_at)):
        aligned.account.add(account)
        if truth is None:
            continue
        name = name_at[index]
        size = box.extent(*truth.size) if truth.size and all(truth.size) else None
        in_fractions = name in saved.in_fractions
        if geometry := saved.geometries.get(name):
            truth, _ = truth.fitted(geometry)
        elif size is not None:
            truth = truth.with_boxes(truth.boxes * size) if truth.normalised else truth
            if in_fractions and name in saved.images:
                scales[saved.images[name]] = size
        elif name in saved.images and truth.objects and truth.normalised != in_fractions:
            raise _sizes_unknown(name, where, in_fractions)
        else:  # overlaps are the same in fractions as in pixels
            aligned.in_fractions |= truth.normalised
        aligned.images.append(name)
        aligned.truths.append(truth)
    if saved.in_fractions:
        numbers, _, _, boxes = saved.columns()
        boxes *= scales[numbers]
    return aligned


def _pair(
    saved: SavedPredictions, named: NamedLabels, where: str, account: LabelAccount
) -> dict[int, str]:
    """Predicted images' names, by the place of their labels in the index."""
    names = {as_path(name): name for name in saved.images}
    # The labels may give more of an image's folders than the predictions do, or others.
    paired = named.index.pair({path: path for path in names}, outranked=account.named_outranked)
    rest = named.index.pair({path: name_of(path) for path in names if path not in paired})
    if names and not (paired or rest):
        raise UsageError(
            f"No label in {where} is named like a predicted image, such as "
            f"{next(iter(saved.images))}. Check that the two belong together."
        )
    account.named_fitted = {*rest.values(), *paired.values()}
    return {index: names[path] for path, index in (*rest.items(), *paired.items())}


def _refuse_tiny_boxes(saved: SavedPredictions) -> None:
    boxes = saved.boxes()
    if not len(boxes) or saved.in_fractions:
        return
    if boxes.max() <= 2 or (boxes[:, 2:] - boxes[:, :2]).max() < 1:
        raise UsageError(
            "Every predicted box is under a pixel, so they are most likely fractions of their "
            "images. Multiply them by each image's width and height."
        )


def _sizes_unknown(image: str, where: str, predicted_in_fractions: bool) -> UsageError:
    which, other = "predictions", f"labels in {where}"
    if not predicted_in_fractions:
        which, other = other, which
    return UsageError(
        f"The {which} are fractions of images such as {image}, whose sizes are unknown, and the "
        f"{other} are pixels. Give COCO or VOC labels that state sizes, or a lookonce OUTPUT as "
        "PREDICTIONS."
    )
