"""`lookonce compare`: how two OUTPUTs differ on the images that both hold."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.core.classes import find_class
from pipeline.core.errors import UsageError
from pipeline.core.names import counted, first_few
from pipeline.metrics.agreement import Agreement, agreement_of
from pipeline.metrics.comparison import ENOUGH_IMAGES, Comparison, compare_rankings
from pipeline.metrics.matching import Predicted
from pipeline.metrics.ranking import Ranking
from pipeline.results import Output
from pipeline.storage.files import PathLike
from pipeline.storage.parquet import BOX_COLUMNS
from pipeline.workflows.places import whole_output

_MOST_DISPUTED = 10


@dataclass(kw_only=True)
class CompareResult:
    models: tuple[str, str]
    images: int  # that both hold
    min_score: float  # of the boxes in `agreement`
    agreement: Agreement
    labelled: int = 0  # the images that `ap` rests on
    ap: Comparison | None = None  # VOC07; `before` is the first OUTPUT's, `after` the second's
    notes: list[str] = field(default_factory=list)


def compare(output: PathLike, other_output: PathLike) -> CompareResult:
    """Compare the latest model of each OUTPUT, on the images and classes that both have.

    Images are paired by content, so the two may have been labelled from different places.
    """
    first, second = _Side(whole_output(output)), _Side(whole_output(other_output))
    spelt = {name: find_class(name, second.classes) for name in first.classes}
    shared = {name: theirs for name, theirs in spelt.items() if theirs}
    if not shared:
        raise UsageError(f"{first.model} and {second.model} have no class in common.")
    first.numbers, second.numbers = (
        {name: number for number, name in enumerate(names)} for names in (shared, shared.values())
    )
    hashes = pc.unique(first.images["content_hash"])
    hashes = hashes.filter(pc.is_in(hashes, pc.unique(second.images["content_hash"])))
    if not len(hashes):
        raise UsageError(
            f"{output} and {other_output} have no image in common. Label the same ones into both."
        )

    min_score = max(unit.min_score for unit in first.units + second.units)
    boxes = first.boxes(hashes, min_score), second.boxes(hashes, min_score)
    names = first.names_of(hashes).to_pylist()
    result = CompareResult(
        models=(first.model, second.model),
        images=len(hashes),
        min_score=min_score,
        agreement=agreement_of(*boxes, names, list(shared), _MOST_DISPUTED),
        notes=[note for side in (first, second) for note in side.left_out(hashes)],
    )
    _compare_ap(first, second, result)
    return result


class _Side:
    """One OUTPUT's latest model, and the readable images that it labelled."""

    def __init__(self, held: Output) -> None:
        self.held, self.model = held, held.latest_model()
        record = held.model(self.model)
        self.classes, self.trained_on = record.classes, record.trained_on
        self.units = [unit for unit in held.units if unit.model == self.model]
        rows = held.read("images", self.units, ("image", "content_hash", "status", "has_labels"))
        self.images = rows.filter(pc.field("status") == "ok")
        self.numbers: Mapping[str, int] = {}  # of the classes that both sides have

    def names_of(self, hashes: pa.Array) -> pa.Array:
        """The first image with each content."""
        rows = pc.index_in(hashes, self.images["content_hash"].combine_chunks())
        return self.images["image"].take(rows).combine_chunks()

    def boxes(self, hashes: pa.Array, min_score: float) -> Predicted:
        rows = self.held.read("detections", self.units, ("image", "label", "score", *BOX_COLUMNS))
        image = pc.index_in(rows["image"], self.names_of(hashes)).fill_null(-1).to_numpy()
        label = pc.index_in(rows["label"], pa.array(self.numbers.keys())).fill_null(-1).to_numpy()
        label = np.array([*self.numbers.values(), -1])[label]
        score = rows["score"].to_numpy()
        found = Predicted(image, label, score, np.column_stack([rows[c] for c in BOX_COLUMNS]))
        return found.take((image >= 0) & (label >= 0) & (score >= np.float32(min_score)))

    def labels(self) -> dict[str, list[int | None]]:
        """By content: for each labelled copy, a digest of its true objects, if they were kept."""
        digests: dict[str, int | None] = defaultdict(int)
        shared_class = cache(partial(find_class, classes=list(self.numbers)))
        for unit in self.held.labelled_units(self.model):
            if "truths" not in unit.tables:
                digests |= dict.fromkeys(self.held.table("images", unit)["image"].to_pylist())
            for row in self.held.table("truths", unit).to_pylist():
                if name := shared_class(row["label"]):
                    box = (round(row[corner]) for corner in BOX_COLUMNS)
                    found = self.numbers[name], row["difficult"], row["crowd"], *box
                    digests[row["image"]] = (digests[row["image"]] or 0) + hash(found)
        labels = defaultdict(list)
        for row in self.images.filter(pc.field("has_labels")).to_pylist():
            labels[row["content_hash"]].append(digests[row["image"]])
        return labels

    def ranking(self, without: set[str]) -> Ranking:
        whole = self.held.ranking(self.model, without)
        return Ranking({name: whole.classes[name] for name in self.numbers}, whole.images)

    def left_out(self, hashes: pa.Array) -> list[str]:
        alone = len(self.images) - pc.sum(pc.is_in(self.images["content_hash"], hashes)).as_py()
        others = sum(unit.images for unit in self.held.units if unit.model != self.model)
        own = [name for name in self.classes if name not in self.numbers]
        reasons = {
            f"{counted(alone, 'image')} that the other lacks": alone,
            f"{counted(others, 'image')} of earlier models": others,
            f"{counted(len(own), 'class')} that the other lacks ({first_few(own, 3)})": len(own),
        }
        found = [reason for reason, count in reasons.items() if count]
        return [f"Left out of {self.held.uri}: {'; '.join(found)}."] if found else []


def _compare_ap(first: _Side, second: _Side, result: CompareResult) -> None:
    """Score both on the images that have the same labels in each, and that neither model saw."""
    ours, theirs = first.labels(), second.labels()
    alike = {key for key in ours.keys() & theirs.keys() if _are_alike(ours[key], theirs[key])}
    unlike = (ours.keys() | theirs.keys()) - alike
    held_by_both = set(first.images["content_hash"].to_pylist()) if unlike else set()
    if differing := unlike & held_by_both.intersection(second.images["content_hash"].to_pylist()):
        result.notes.append(
            f"AP leaves out {counted(len(differing), 'image')} that the two do not label alike. "
            "Run `lookonce detect` into both with the same INPUT and labels."
        )
    if not alike:
        return
    without = unlike | {*first.trained_on, *second.trained_on}
    before, after = first.ranking(without), second.ranking(without)
    if seen := sum(len(ours[key]) for key in alike) - before.images:
        result.notes.append(f"AP leaves out {counted(seen, 'image')} that a model was trained on.")
    if before.images and (ap := compare_rankings(after, before)):
        result.labelled, result.ap = before.images, ap
        if before.images < ENOUGH_IMAGES:
            result.notes.append(f"On fewer than {ENOUGH_IMAGES} images, the intervals say little.")


def _are_alike(ours: list[int | None], theirs: list[int | None]) -> bool:
    return len(ours) == len(theirs) and (None in ours + theirs or set(ours) == set(theirs))
