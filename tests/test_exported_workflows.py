"""An export goes through every workflow that a YOLOv1 does."""

import json
import shutil

import pytest

import pipeline
from pipeline.core.errors import UsageError
from pipeline.detectors.catalogue import open_model
from pipeline.workflows.nightly import nightly
from pipeline.workflows.promote import promote, rollback
from tests.support.results import table
from tests.support.scenes import COLOURS, put, scene, shard

pytest_plugins = ["tests.support.exported_models"]


def test_an_actor_labels_and_scores_with_an_export(ray_cluster, exports, tmp_path):
    folder = put(tmp_path / "in", {"a.tar": shard(range(20))})
    run = pipeline.detect(folder, tmp_path / "out", model=exports / "11-dynamic.onnx")
    assert (run.tally.images, run.precision) == (20, "fp32")
    assert run.mean_ap() > 0.3
    assert set(table(tmp_path / "out", "detections").label) == set(COLOURS)


def test_reruns_calibration_and_export(detect, exports, tmp_path):
    best, output = (
        shutil.copy(exports / "11-dynamic.onnx", tmp_path / "best.onnx"),
        tmp_path / "out",
    )
    put(tmp_path / "in", {"a.tar": shard(range(40))})
    first = detect(model=best, min_score=0.05)
    put(tmp_path / "in", {"b.tar": shard(range(40, 45))})
    assert detect(model=exports / "11-dynamic.onnx", min_score=0.05).tally.images == 5
    assert set(table(output, "matches").model) == {first.model}

    pipeline.calibrate(output, tmp_path / "thresholds.json", target_precision=0.5)
    detect(model=best, min_score=0.05, thresholds=tmp_path / "thresholds.json")
    detections = table(output, "detections")
    assert (detections.verdict == "accept").any()

    pipeline.export(output, tmp_path / "export", format="coco")
    exported = json.loads((tmp_path / "export/annotations.json").read_text())
    assert {category["name"] for category in exported["categories"]} == set(COLOURS)
    assert exported["annotations"]

    shutil.copy(exports / "v8.onnx", best)
    with pytest.raises(UsageError, match="--relabel"):
        detect(model=best, min_score=0.05)


def test_a_registry_of_exports_serves_the_nightly_job(in_process, exports, place, tmp_path):
    """The first model has other classes than the labels, so the second is better for certain."""
    folder, better = exports / "26_openvino_model", exports / "11-dynamic.onnx"
    put(f"{place}/first", {file.name: file.read_bytes() for file in folder.iterdir()})
    put(place, {"better.onnx": better.read_bytes()})
    registry, val = f"{place}/registry", put(tmp_path / "val", {"a.tar": shard(range(100, 130))})

    def labelled_by(seed):
        put(tmp_path / "in", {f"{seed}.png": scene(seed).png()})
        run = nightly([tmp_path / "in"], tmp_path / "out", model=registry)
        assert (run.problems, run.tally.images) == ([], 1)
        return run.model

    promote(registry, f"{place}/first")
    assert labelled_by(0) == open_model(folder).id
    promote(registry, f"{place}/better.onnx", val=val)
    assert labelled_by(1) == open_model(better).id
    rollback(registry)
    assert labelled_by(2) == open_model(folder).id


def test_load_detector_keeps_some_classes(exports):
    detector = pipeline.load_detector(exports / "11-dynamic.onnx", classes=["blue"])
    found = detector.predict(exports / "photos/wide.jpg")
    assert set(found.label) == {"blue"}
    assert found.iloc[0][["x_min", "y_min", "x_max", "y_max"]].tolist() == pytest.approx(
        [135, 210, 248, 285], abs=20
    )
