"""Which of an OUTPUT's boxes `export` and `show` take: `--classes` and `--min-score`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.core.classes import find_class, require_classes
from pipeline.core.errors import require_share
from pipeline.results import Output
from pipeline.results.reading import LabelledImage


@dataclass(frozen=True)
class BoxFilter:
    classes: dict[str, None]  # those kept, in the order and spelling of OUTPUT's models
    min_score: float | None
    names_classes: bool
    remarks: list[str]

    @classmethod
    def of(
        cls, held: Output, classes: str | Sequence[str] | None, min_score: float | None
    ) -> "BoxFilter":
        require_share("--min-score", min_score or 0)
        units = held.units
        by_model = [held.model(model).classes for model in sorted({u.model for u in units})]
        kept = dict.fromkeys(name for own in by_model for name in own)
        if classes is not None:
            names = require_classes(classes, list(kept), held.uri)
            wanted = {find_class(name, own) for name in names for own in by_model}
            kept = dict.fromkeys(name for name in kept if name in wanted)
        stored, remarks = max(unit.min_score for unit in units), []
        if min_score is not None and min_score < stored:
            remarks = [f"boxes below {stored:g} were never kept; `detect --min-score` sets that"]
        return cls(kept, min_score, classes is not None, remarks)

    @property
    def is_narrowing(self) -> bool:
        return self.names_classes or self.min_score is not None

    def apply(self, image: LabelledImage) -> LabelledImage:
        """The image with only the boxes that pass."""
        if not self.is_narrowing:
            return image
        least = float(np.float32(self.min_score or 0))  # scores are stored as float32
        pairs = enumerate(zip(image.labels, image.scores, strict=True))
        rows = [row for row, (label, score) in pairs if label in self.classes and score >= least]
        return image._replace(
            labels=[image.labels[row] for row in rows],
            scores=[image.scores[row] for row in rows],
            verdicts=[image.verdicts[row] for row in rows],
            boxes=image.boxes[rows],
        )
