"""`compare`: AP differences where there are labels, and disagreements where there are none."""

import shutil

import pytest
from typer.testing import CliRunner

import pipeline
from pipeline.cli.app import app
from pipeline.core.digest import content_hash
from pipeline.core.errors import UsageError
from pipeline.workflows.promote import promote
from tests.support.models import save_colour_model
from tests.support.results import table
from tests.support.scenes import labelled_files, put, scene, shard


def printed(*outputs):
    result = CliRunner().invoke(app, ["compare", *map(str, outputs)], catch_exceptions=False)
    return {line.split()[0]: line for line in result.output.splitlines() if line}


def test_ap_differences_are_those_that_promote_finds(detect, model, worse_model, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    first = detect(put(tmp_path / "in", {"a.tar": shard(range(40), 2)}), a, model=worse_model)
    second = detect(put(tmp_path / "elsewhere", labelled_files(range(40), 2)), b)
    result = pipeline.compare(a, b)
    assert (result.images, result.labelled, result.notes) == (40, 40, [])
    assert (result.ap.mean.before, result.ap.mean.after) == pytest.approx(
        (first.mean_ap(), second.mean_ap())
    )
    assert result.ap.classes["red"].interval() == (0, 0)

    promote(tmp_path / "registry", worse_model)
    gain = promote(tmp_path / "registry", model, val=tmp_path / "in").gain
    assert [result.ap.mean.change, *result.ap.mean.interval()] == pytest.approx(gain)
    assert printed(a, b)["blue"].endswith("B is better") and "better" not in printed(a, b)["red"]
    assert printed(b, a)["mean"].endswith("A is better")


def test_only_images_with_the_same_labels_that_neither_model_saw_are_scored(detect, tmp_path):
    trained = save_colour_model(tmp_path / "m", trained_on=[content_hash(scene(2).png())])
    detect(put(tmp_path / "in", labelled_files(range(10))), tmp_path / "a", classes="red,blue")
    files = labelled_files(range(1, 13)) | {"00003.xml": scene(99).xml()}
    del files["00004.xml"]
    detect(put(tmp_path / "other", files), tmp_path / "b", model=trained)
    result = pipeline.compare(tmp_path / "a", tmp_path / "b")
    assert (result.images, result.labelled) == (9, 6)
    assert {name: own.interval() for name, own in result.ap.classes.items()} == dict.fromkeys(
        ("red", "blue"), (0, 0)
    )
    notes = " ".join(result.notes)
    for said in (
        "1 image that the other",
        "3 images that the other",
        "(green)",
        "2 images that the two",
        "1 image that a model was trained",
        "fewer than 30",
    ):
        assert said in notes


def test_without_labels_it_says_where_they_disagree(detect, worse_model, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    put(tmp_path / "in", {f"{n}.png": scene(n, 3).png() for n in range(25)})
    detect(output=a), detect(output=b, model=worse_model, min_score=0.5)
    result, boxes = pipeline.compare(a, b), table(a, "detections").query("score >= 0.5")
    counts = boxes.label.value_counts()
    assert result.ap is None and result.agreement.classes == {
        "blue": (0, counts["blue"], 0),
        "red": (counts["red"], 0, 0),
        "green": (counts["green"], 0, 0),
    }
    worst = boxes.query("label == 'blue'").groupby("image").score.sum().nlargest(10)
    assert [disputed.image for disputed in result.agreement.images] == worst.index.tolist()
    lines = printed(b, a)
    assert (
        lines["blue"].split() == ["blue", "0", "0", str(counts["blue"])] and worst.index[0] in lines
    )
    assert pipeline.compare(a, a).agreement.images == []


def test_outputs_with_no_boxes_or_nothing_in_common(detect, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    detect(put(tmp_path / "in", labelled_files([0])), a, min_score=1, classes="red")
    assert printed(a, a)["A"] and pipeline.compare(a, a).agreement.classes == {}
    detect(output=b, classes="blue")
    with pytest.raises(UsageError, match="no class in common"):
        pipeline.compare(a, b)
    shutil.rmtree(b)
    detect(put(tmp_path / "other", labelled_files([1])), b)
    with pytest.raises(UsageError, match="no image in common"):
        pipeline.compare(a, b)
