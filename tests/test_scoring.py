"""AP against worked cases, published values, pycocotools and a plain loop."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import pipeline
from pipeline.core import boxes as box
from pipeline.core.errors import LabelError, UsageError
from pipeline.core.records import TrueObject, Truth
from pipeline.metrics.ap import average_precision, class_ap
from pipeline.metrics.matches import match_table
from pipeline.metrics.matching import Predicted
from pipeline.metrics.ranking import MatchRows, rank
from tests.support.boxes import from_xywh
from tests.support.plain_voc import plain_voc_ap
from tests.support.results import lasting, table
from tests.support.scenes import coco_json, labelled_files, put, scene

CLASSES = ["a", "b", "c"]


def random_case(seed, images=12, crowds=False, clutter=6):
    """Boxes on a coarse lattice and scores in tenths, so that ties of every kind occur."""
    random = np.random.default_rng(seed)

    def some_box():
        return from_xywh(random.integers([0, 0, 2, 2], [12, 12, 9, 9], (1, 4)) * 5.0)[0]

    truths, rows = [], []
    for image in range(images):
        objects = []
        for _ in range(random.integers(5)):
            label, corners, odd = int(random.integers(3)), some_box(), random.random() < 0.2
            objects.append(
                TrueObject(CLASSES[label], corners.tolist(), odd and not crowds, odd and crowds)
            )
            rows += [
                (image, label, corners + random.integers(-3, 4, 4))
                for _ in range(random.integers(3))
            ]
        rows += [(image, int(random.integers(3)), some_box()) for _ in range(clutter)]
        truths.append(Truth(tuple(objects)))
    image, label, boxes = map(np.array, zip(*rows, strict=True))
    return Predicted(image, label, random.integers(1, 11, len(rows)) / 10, boxes), truths


def ranking_of(predicted, truths):
    names = [str(n) for n in range(len(truths))]
    matches = match_table(names, predicted, truths, CLASSES)
    return rank(MatchRows.of(matches, names, CLASSES), CLASSES, len(names))


def test_every_outcome():
    objects = [("a", [0, 0, 10, 10]), ("b", [20, 0, 30, 10]), ("a", [40, 0, 50, 10], True)]
    truth = Truth(
        (*(TrueObject(*o) for o in objects), TrueObject("a", [0, 50, 99, 99], crowd=True))
    )
    cases = {
        "correct": [0, 0, 10, 5],
        "duplicate": [0, 0, 10, 10],
        "localisation": [0, 0, 10, 4],
        "wrong class": [20, 0, 30, 10],
        "background": [70, 0, 80, 10],
        "ignored": [40, 0, 50, 10],
    }
    boxes = box.as_boxes([*cases.values(), [5, 55, 9, 59]])
    predicted = Predicted(np.zeros(7, int), np.zeros(7, int), np.linspace(0.9, 0.3, 7), boxes)
    matches = match_table(["x"], predicted, [truth], CLASSES).to_pydict()
    assert matches["outcome"] == [*cases, "ignored", "missed"]
    assert matches["true_label"] == ["a", "a", "a", "b", None, "a", None, "b"]


@given(st.integers(0, 10_000))
def test_voc_equals_a_plain_loop(seed):
    predicted, truths = random_case(seed)
    ranking = ranking_of(predicted, truths)
    ours = [
        [average_precision(ranking, p)[name][0] for p in ("voc07", "voc12")] for name in CLASSES
    ]
    np.testing.assert_allclose(ours, plain_voc_ap(predicted, truths, CLASSES), atol=1e-12)


@given(st.integers(0, 10_000), st.sampled_from(["voc12", "coco"]))
def test_a_bootstrap_weight_of_zero_leaves_an_image_out(seed, protocol):
    predicted, truths = random_case(seed)
    weights = (np.arange(12) < 7).astype(np.int16)[None]
    fewer = ranking_of(predicted.take(predicted.image < 7), truths[:7])
    weighted = class_ap(ranking_of(predicted, truths).classes["a"], protocol, weights)
    np.testing.assert_allclose(weighted[0], average_precision(fewer, protocol)["a"])


@pytest.mark.parametrize("seed", range(12))
def test_coco_equals_pycocotools_with_crowds_and_ties(seed, tmp_path):
    predicted, truths = random_case(seed, crowds=True, clutter=6 if seed else 400)
    annotations = [
        {"image_id": image + 5, "category_id": CLASSES.index(o.class_name), "iscrowd": int(o.crowd)}
        | {"bbox": box.to_xywh(box.as_boxes(o.box))[0].tolist(), "area": 1}
        for image, truth in enumerate(truths)
        for o in truth.objects
    ]
    labels = {
        "images": [{"id": n + 5, "file_name": f"{99 - n}.jpg"} for n in range(len(truths))],
        "categories": [{"id": n, "name": name} for n, name in enumerate(CLASSES)],
        "annotations": [row | {"id": n} for n, row in enumerate(annotations, 1)],
    }
    columns = predicted.image + 5, predicted.label, predicted.score, box.to_xywh(predicted.boxes)
    keys = "image_id", "category_id", "score", "bbox"
    results = [
        dict(zip(keys, row, strict=True))
        for row in zip(*(c.tolist() for c in columns), strict=True)
    ]
    put(
        tmp_path,
        {"labels.json": json.dumps(labels).encode(), "results.json": json.dumps(results).encode()},
    )

    reference = COCO(tmp_path / "labels.json")
    theirs = COCOeval(reference, reference.loadRes(results), "bbox")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    pipeline.evaluate(tmp_path / "results.json", tmp_path / "out", labels=tmp_path / "labels.json")
    ours = table(tmp_path / "out", "ap").query("protocol == 'coco'")[["ap", "ap50", "ap75"]].mean()
    np.testing.assert_allclose(ours, theirs.stats[:3], atol=1e-12)


def test_perfect_boxes_score_one_though_ids_start_at_zero(tmp_path):
    labels = coco_json({"a.png": scene(0), "b.png": scene(1)})
    results = [row | {"score": 0.9} for row in json.loads(labels)["annotations"]]
    put(tmp_path, {"l.json": labels, "all.json": json.dumps(results).encode(), "none.json": b"[]"})
    for name, expected in (("all", 1), ("none", 0)):
        run = pipeline.evaluate(
            tmp_path / f"{name}.json", tmp_path / name, labels=tmp_path / "l.json"
        )
        assert [run.mean_ap(p) for p in ("voc07", "voc12", "coco")] == pytest.approx([expected] * 3)


def test_evaluating_our_own_output_repeats_its_ap(detect, tmp_path):
    detect(put(tmp_path / "in", labelled_files(range(12))))
    pipeline.evaluate(tmp_path / "out", tmp_path / "again", labels=tmp_path / "in")
    columns = ["model", "protocol", "label", "ap", "truths"]
    pd.testing.assert_frame_equal(*(lasting(tmp_path / n, "ap")[columns] for n in ("out", "again")))
    with pytest.raises(UsageError, match="folder of its own"):
        pipeline.evaluate(tmp_path / "out", tmp_path / "out", labels=tmp_path / "in")
    next((tmp_path / "out/matches").rglob("*.parquet")).unlink()
    with pytest.raises(UsageError, match="went missing"):
        pipeline.evaluate(tmp_path / "out", tmp_path / "damaged", labels=tmp_path / "in")


def test_predictions_that_do_not_fit_are_refused(tmp_path):
    put(tmp_path, {"labels/a.xml": scene(0).xml(), "comp4_det_test_red.txt": b"b 0.9 1 1 5 5"})
    given = tmp_path / "comp4_det_test_red.txt", tmp_path / "out"
    with pytest.raises(UsageError, match="named like a predicted image"):
        pipeline.evaluate(*given, labels=tmp_path / "labels")
    put(tmp_path, {"comp4_det_test_red.txt": b"a 0.9 1 1 5 5\na 0.9 1 1 5"})
    with pytest.raises(LabelError, match="line 2"):
        pipeline.evaluate(*given, labels=tmp_path / "labels")


def test_intervals_hold_the_figure_and_narrow_with_more_images(detect, tmp_path):
    widths = []
    for count in (25, 400):
        detect(
            put(tmp_path / f"in{count}", labelled_files(range(count), 4)), tmp_path / f"out{count}"
        )
        ap = table(tmp_path / f"out{count}", "ap")
        assert ((ap.ap_low <= ap.ap) & (ap.ap <= ap.ap_high)).all()
        widths.append((ap.ap_high - ap.ap_low).mean())
    assert 2.5 < widths[0] / widths[1] < 6


@pytest.mark.parametrize(("iou", "expected"), [(0.5, [88.64, 89.58]), (0.75, [49.24, 50.97])])
def test_published_toy_values(iou, expected, data, tmp_path):
    toy = data / "scoring/toy"
    run = pipeline.evaluate(toy / "detections", tmp_path, labels=toy / "truth", iou=iou)
    assert [100 * run.mean_ap(p) for p in ("voc07", "voc12")] == pytest.approx(expected, abs=0.01)


def test_published_coco_values(data, tmp_path):
    pipeline.evaluate(
        data / "scoring/coco/results.json", tmp_path, labels=data / "scoring/coco/truth.json"
    )
    ours = 100 * table(tmp_path, "ap").query("protocol == 'coco'")[["ap", "ap50"]].mean()
    assert ours.tolist() == pytest.approx([50.3647, 69.6973], abs=0.001)


def test_darknets_own_detections(data, tmp_path):
    kit = data / "scoring/darknet/voc2007-test.tar.xz"
    pipeline.evaluate(kit, tmp_path, labels=kit)
    ours = 100 * table(tmp_path, "ap").query("protocol == 'voc07'").set_index("label").ap
    expected = {"aeroplane": 61.37, "bird": 53.38, "bottle": 20.32, "car": 65.85, "cat": 78.43}
    assert ours[ours > 0].to_dict() == pytest.approx(expected | {"diningtable": 63.46}, abs=0.01)
