"""From a slice's predictions to its rows in each table."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

import numpy as np
import pyarrow as pa

from pipeline.core.boxes import as_boxes
from pipeline.core.errors import ImageError
from pipeline.core.names import class_key
from pipeline.core.provenance import copied_from
from pipeline.core.records import Prediction, Sample, Truth
from pipeline.metrics.drift import BEST_SCORE, BOXES, EMPTY, ERRORS, Moments
from pipeline.metrics.matches import match_table
from pipeline.metrics.matching import SCORE_FLOOR, Predicted
from pipeline.metrics.thresholds import Thresholds
from pipeline.results.tables import DETECTIONS, FRAMES, IMAGES, ORIGINALS, TRUTHS
from pipeline.storage import parquet

Result = Prediction | ImageError


@dataclass(frozen=True, kw_only=True)
class RowSettings:
    model: str
    classes: tuple[str, ...]
    min_score: float
    thresholds: Thresholds | None
    run: str


@dataclass
class Tally:
    """Counts over the images of a unit, or of a run."""

    units: int = 0
    images: int = 0
    errors: int = 0
    empty: int = 0
    labelled: int = 0
    longer_sides: Counter[int] = field(default_factory=Counter)  # of the pictures, in pixels
    causes: Counter[str] = field(default_factory=Counter)  # of the errors
    kept: int = 0  # images that were read again, and whose boxes stayed
    rescored: int = 0  # those of them that got new scores
    score_sum: float = 0
    boxes: Counter[str] = field(default_factory=Counter)
    unknown_classes: Counter[str] = field(default_factory=Counter)
    remarks: Counter[str] = field(default_factory=Counter)
    #: Sums of each image's own squared figures, from which one night's spread is known.
    boxes_squared: Counter[str] = field(default_factory=Counter)
    best_scores: float = 0
    best_scores_squared: float = 0

    def add(self, other: "Tally") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    def moments(self) -> dict[str, Moments]:
        read = self.images - self.errors
        return {
            ERRORS: Moments(self.images, self.errors, self.errors),
            EMPTY: Moments(read, self.empty, self.empty),
            BEST_SCORE: Moments(read - self.empty, self.best_scores, self.best_scores_squared),
            **{BOXES + c: Moments(read, n, self.boxes_squared[c]) for c, n in self.boxes.items()},
        }


def unit_tables(
    samples: Sequence[Sample], results: Sequence[Result], settings: RowSettings, now: datetime
) -> tuple[dict[str, pa.Table], Tally]:
    origin = {"model": settings.model, "run": settings.run, "labelled_at": now}
    read = [(s, r) for s, r in zip(samples, results, strict=True) if isinstance(r, Prediction)]
    predicted = Predicted.of([result.detections for _, result in read])
    shown = predicted.take(predicted.score >= np.float32(settings.min_score))
    labels = pa.array(settings.classes).take(shown.label)
    detections = {
        "image": pa.array([sample.image for sample, _ in read], pa.string()).take(shown.image),
        "label": labels,
        "score": shown.score.astype(np.float32),
        **parquet.box_columns(shown.boxes),
    }
    if settings.thresholds:
        detections["verdict"] = settings.thresholds.verdicts(labels, shown.score)

    counts = np.bincount(shown.image, minlength=len(read))
    fitted = {s.image: s.truth.fitted(r.geometry) for s, r in read if s.truth is not None}
    truths = {image: truth for image, (truth, _) in fitted.items()}
    count_of = {
        sample.image: count for (sample, _), count in zip(read, counts.tolist(), strict=True)
    }
    images = [
        _image_row(sample, result, count_of.get(sample.image, 0), fitted.get(sample.image)) | origin
        for sample, result in zip(samples, results, strict=True)
    ]
    scored = Predicted.of([result.detections for sample, result in read if sample.image in truths])
    scored = scored.take(scored.score >= np.float32(SCORE_FLOOR))
    known = set(map(class_key, settings.classes))
    squared: Counter[str] = Counter()
    for (_, label), count in Counter(
        zip(shown.image.tolist(), shown.label.tolist(), strict=True)
    ).items():
        squared[settings.classes[label]] += count**2
    best = shown.score[np.unique(shown.image, return_index=True)[1]]
    tally = Tally(
        units=1,
        images=len(samples),
        errors=len(samples) - len(read),
        empty=int((counts == 0).sum()),
        labelled=len(truths),
        longer_sides=Counter(max(result.geometry[:2]) for _, result in read),
        causes=Counter(str(row["error"]) for row in images if row["status"] != "ok"),
        score_sum=float(shown.score.sum()),
        boxes=Counter(labels.to_pylist()),
        boxes_squared=squared,
        best_scores=float(best.sum()),
        best_scores_squared=float(best @ best),
        unknown_classes=Counter(
            o.class_name
            for truth in truths.values()
            for o in truth.objects
            if class_key(o.class_name) not in known
        ),
        remarks=Counter(remark for _, remarks in fitted.values() for remark in remarks),
    )
    tables = {
        "detections": parquet.build(DETECTIONS, detections, **origin),
        "matches": match_table(
            list(truths),
            scored,
            list(truths.values()),
            settings.classes,
            model=settings.model,
            run=settings.run,
        ),
        "images": pa.Table.from_pylist(images, IMAGES),
    }
    if truths:
        tables["truths"] = _truth_table(truths, settings.run)
    if copies := {s.image: original for s in samples if (original := copied_from(s.data))}:
        columns = {"image": list(copies), "original_hash": list(copies.values())}
        tables["originals"] = parquet.build(ORIGINALS, columns, run=settings.run)
    if frames := [
        {"image": s.image, "video": s.source, "frame": s.frame.number, "seconds": s.frame.seconds}
        for s, _ in read
        if s.frame
    ]:
        tables["frames"] = pa.Table.from_pylist(frames, FRAMES)
    return tables, tally


def _truth_table(truths: Mapping[str, Truth], run: str) -> pa.Table:
    objects = [found for truth in truths.values() for found in truth.objects]
    corners = as_boxes([found.box for found in objects]).T
    columns = {
        "image": [image for image, truth in truths.items() for _ in truth.objects],
        "label": [found.class_name for found in objects],
        **dict(zip(parquet.BOX_COLUMNS, corners, strict=True)),
        "difficult": [bool(found.difficult) for found in objects],
        "crowd": [bool(found.crowd) for found in objects],
    }
    return parquet.build(TRUTHS, columns, run=run)


def _image_row(
    sample: Sample, result: Result, detections: int, fitted: tuple[Truth, list[str]] | None
) -> dict[str, object]:
    row: dict[str, object] = {
        "image": sample.image,
        "source": sample.source,
        "key": sample.key,
        "detections": detections,
        "has_labels": fitted is not None,
        "label_id": sample.label_id if fitted else None,
        "content_hash": sample.hash,
        "remarks": "; ".join(fitted[1]) or None if fitted else None,
    }
    if isinstance(result, ImageError):
        return row | {"status": "error", "error": sample.fault or str(result)}
    return row | {"status": "ok", **result.geometry._asdict()}
