"""VOC scoring against a plain loop, and `evaluate` on ten times as many detections."""

import time
from pathlib import Path

import numpy as np

from benchmarks.harness import lookonce, show
from pipeline.annotations.candidates import read_label
from pipeline.annotations.named import read_named_labels
from pipeline.annotations.predictions import read_predictions
from pipeline.metrics.ap import average_precision
from pipeline.metrics.matching import Actual, Outcome, Predicted, match_voc
from pipeline.metrics.ranking import MatchRows, rank
from pipeline.results.tables import DETECTIONS
from pipeline.storage import parquet
from tests.support.plain_voc import plain_voc_ap
from tests.support.scenes import tar_bytes


def our_voc_ap(predicted, truths, classes):
    """The steps of `match_table` and `ap_table` that the plain loop does too."""
    actual = Actual.of(truths, classes)
    matching, unfound = match_voc(predicted, actual), actual.counted
    unfound[matching.truth[matching.outcome == Outcome.CORRECT]] = False
    missed, blank = actual.take(unfound), np.zeros(unfound.sum(), np.int8)
    no_bits = np.zeros(len(matching.outcome), np.int8)
    found = MatchRows(*predicted[:3], matching.outcome, no_bits, no_bits)
    rows = MatchRows.join(
        [found, MatchRows(*missed[:2], blank, blank + Outcome.MISSED, blank, blank)]
    )
    ranking = rank(rows, classes, len(truths))
    return np.hstack([list(average_precision(ranking, p).values()) for p in ("voc07", "voc12")])


def run(photos: Path, scratch: Path) -> None:
    kit = photos.parents[1] / "scoring/darknet/voc2007-test.tar.xz"
    labels = read_named_labels(kit)
    saved = read_predictions(kit, labels)
    files = {Path(candidate.origin).stem: candidate.label for candidate in labels.index.candidates}
    names = list(dict.fromkeys([*saved.images, *files]))
    truths, classes = [read_label(files[name]) for name in names], list(saved.classes)
    predicted = Predicted(*map(np.ascontiguousarray, saved.columns()))

    seconds, results = {}, {}
    for scorer in (plain_voc_ap, our_voc_ap) * 3:
        started, results[scorer] = time.perf_counter(), scorer(predicted, truths, classes)
        seconds[scorer] = min(seconds.get(scorer, np.inf), time.perf_counter() - started)
    np.testing.assert_allclose(results[our_voc_ap], results[plain_voc_ap])
    ours, plain = seconds[our_voc_ap], seconds[plain_voc_ap]
    show(
        f"VOC AP of {len(predicted.score):,} detections",
        f"{ours:.3f} s, {plain / ours:.1f} times the plain loop",
    )

    for copies in (1, 10):
        folder = scratch / str(copies)
        for copy in range(copies):
            columns = {
                "image": np.array([f"{copy}_{name}" for name in names])[predicted.image],
                "label": np.array(classes)[predicted.label],
                "score": predicted.score.astype(np.float32),
                **parquet.box_columns(predicted.boxes),
            }
            parquet.write_table(
                f"{folder}/saved/{copy}.parquet", parquet.build(DETECTIONS, columns)
            )
        xml = {
            f"{n}_{name}.xml": label.member.read()
            for n in range(copies)
            for name, label in files.items()
        }
        (folder / "labels.tar").write_bytes(tar_bytes(xml))
        done = lookonce(
            "evaluate", folder / "saved", folder / "out", "--labels", folder / "labels.tar"
        )
        show(
            f"evaluate, {copies * len(predicted.score):,} detections",
            f"{done.seconds:.1f} s, {done.driver_mb:.0f} MB",
        )
