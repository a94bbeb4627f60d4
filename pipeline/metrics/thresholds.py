"""A score per class above which boxes are right often enough to accept without a look."""

from dataclasses import asdict, dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline import storage
from pipeline.core.boxes import Array
from pipeline.core.digest import fingerprint
from pipeline.core.errors import UsageError
from pipeline.metrics.ap import precision_recall
from pipeline.metrics.matching import Outcome
from pipeline.metrics.prevalence import LEVELS, Prevalence
from pipeline.metrics.ranking import ClassRanking, MatchRows, Ranking
from pipeline.storage.documents import read_document, write_document
from pipeline.storage.files import PathLike

FORMAT_VERSION = 2  # version 1 lacks `calibration_set` and `ruled_out`
ENOUGH_HITS = 30  # a class with fewer correct boxes than this shares the pooled threshold
_Z = 1.2816  # the precision is at least the target with 90% confidence


@dataclass(frozen=True, kw_only=True)
class ClassThreshold:
    threshold: float | None  # None: no score reaches the target, so every box goes to review
    precision: float | None
    recall: float | None
    accepted: int
    pooled: bool  # it shares a threshold, which holds the target only over all who share it
    ruled_out: float | None = None  # its own precision at that threshold, if surely too low


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    model: str
    target_precision: float
    images: int
    classes: dict[str, ClassThreshold]
    calibration_set: Prevalence | None = None

    @property
    def version(self) -> str:
        """Changes only when a verdict could."""
        return fingerprint({name: fit.threshold for name, fit in self.classes.items()})

    def verdicts(self, labels: pa.Array | pa.ChunkedArray, scores: Array) -> pa.Array:
        limits = [
            np.inf if fit.threshold is None else fit.threshold for fit in self.classes.values()
        ]
        rows = pc.index_in(labels, pa.array(self.classes.keys())).fill_null(len(limits))
        accepted = scores >= np.array([*limits, np.inf], np.float32)[np.asarray(rows)]
        return pc.if_else(accepted, "accept", "review")

    def save(self, uri: str) -> None:
        write_document(uri, FORMAT_VERSION, asdict(self))


def load_thresholds(path: PathLike, model: str, *alike: str) -> Thresholds:
    """Those of `model`. They may have been fitted for one that is `alike`."""
    uri = storage.resolve(path)
    if not storage.stat(uri):
        raise UsageError(f"{path} does not exist. Make it with `lookonce calibrate`.")
    content = read_document(uri, FORMAT_VERSION)
    try:
        classes = {name: ClassThreshold(**fit) for name, fit in content.pop("classes").items()}
        counts = content.pop("calibration_set", None)
        thresholds = Thresholds(**content, classes=classes, calibration_set=_prevalence(counts))
        if not all(fit.threshold is None or np.isfinite(fit.threshold) for fit in classes.values()):
            raise TypeError
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UsageError(
            f"{path} holds no usable thresholds. Make it with `lookonce calibrate`."
        ) from error
    if thresholds.model not in (model, *alike):
        raise UsageError(
            f"{path} was fitted for {thresholds.model}, and means nothing for {model}. "
            "Run `lookonce calibrate` on this model's output."
        )
    return replace(thresholds, model=model)


def _prevalence(stored: dict | None) -> Prevalence | None:
    if stored is None:
        return None
    images = int(stored["images"])
    showing = {name: list(map(int, counts)) for name, counts in stored["showing"].items()}
    if any(len(c) != len(LEVELS) or min(c) < 0 or max(c) > images for c in showing.values()):
        raise ValueError
    return Prevalence(images=images, min_score=float(stored["min_score"]), showing=showing)


def fit_thresholds(ranking: Ranking, model: str, target: float, min_score: float = 0) -> Thresholds:
    """Give each class the lowest score at which its precision is surely at least `target`."""
    if not 0 < target < 1:
        raise UsageError(
            f"--target-precision is {target:g}. Give a number between 0 and 1, such as 0.9."
        )
    rare = {name for name, own in ranking.classes.items() if _hits(own, min_score) < ENOUGH_HITS}
    pool = _pooled([ranking.classes[name] for name in rare]) if rare else None
    if pool is None or _hits(pool, min_score) < ENOUGH_HITS:
        pool = _pooled(list(ranking.classes.values()))
    shared = _lowest_safe_score(pool, target, min_score)
    classes = {
        name: _sharing(own, shared, target)
        if name in rare
        else _measure(own, _lowest_safe_score(own, target, min_score))
        for name, own in ranking.classes.items()
    }
    return Thresholds(model=model, target_precision=target, images=ranking.images, classes=classes)


def _hits(own: ClassRanking, min_score: float) -> int:
    rows = own.predictions
    return int(((rows.outcome == Outcome.CORRECT) & (rows.score >= min_score)).sum())


def _pooled(classes: list[ClassRanking]) -> ClassRanking:
    rows = MatchRows.join(own.predictions for own in classes)
    return ClassRanking(rows.take(np.argsort(-rows.score)), np.empty(0))


def _lowest_safe_score(own: ClassRanking, target: float, min_score: float) -> float | None:
    scores, hits, seen = precision_recall(own)
    at_least, _ = _precision_bounds(hits, seen)
    safe = scores[(at_least >= target) & (scores >= min_score)]
    return float(safe[-1]) if len(safe) else None


def _precision_bounds(hits: Array | float, seen: Array | int) -> tuple[Array, Array]:
    """Wilson's bounds, so that 9 right out of 10 is not taken for 90%, nor 8 for less."""
    spread = _Z * np.sqrt(hits * (seen - hits) / seen + _Z**2 / 4)
    return (hits + _Z**2 / 2 - spread) / (seen + _Z**2), (hits + _Z**2 / 2 + spread) / (
        seen + _Z**2
    )


def _sharing(own: ClassRanking, shared: float | None, target: float) -> ClassThreshold:
    """The pooled threshold, unless the class's own boxes show that it misses the target there."""
    fit = replace(_measure(own, shared), pooled=True)
    if shared is None or not fit.accepted:
        return fit
    _, at_most = _precision_bounds(_hits(own, shared), fit.accepted)
    if at_most >= target:
        return fit
    return replace(_measure(own, None), pooled=True, ruled_out=fit.precision)


def _measure(own: ClassRanking, threshold: float | None) -> ClassThreshold:
    rows, limit = own.predictions, np.inf if threshold is None else threshold
    accepted = int(((rows.score >= limit) & (rows.outcome != Outcome.IGNORED)).sum())
    hits, truths = _hits(own, limit), len(own.truth_images)
    return ClassThreshold(
        threshold=threshold,
        precision=hits / accepted if accepted else None,
        recall=hits / truths if truths else None,
        accepted=accepted,
        pooled=False,
    )
