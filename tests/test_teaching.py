"""Training from a teacher's boxes, with no labels."""

from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline.core import boxes as box
from pipeline.core.errors import LookonceError, UsageError
from pipeline.core.kinds import Kind
from pipeline.core.records import Sample, TrueObject, Truth
from pipeline.inputs.sources import Source
from pipeline.results.reading import LabelledImage
from pipeline.storage import Entry
from pipeline.training.lessons import Lessons, choose_cuts
from pipeline.training.sampling import sources_to_sample
from tests.support import hub
from tests.support.results import table
from tests.support.scenes import labelled_files, put, scene, tar_bytes
from tests.support.training import SMALL, Listener, train_in_process
from tests.support.videos import video


@pytest.fixture
def train(in_process, monkeypatch, tmp_path):
    """From four unlabelled shards of 30 pictures."""
    train_in_process(monkeypatch)
    shards = {
        f"{n}.tar": tar_bytes({f"{k}.png": scene(k).png() for k in range(30 * n, 30 * n + 30)})
        for n in range(4)
    }
    put(tmp_path / "in", shards)
    return lambda **options: pipeline.train(tmp_path / "in", tmp_path / "out", **SMALL | options)


def seen(*found, image="a"):
    labels, scores, boxes = zip(*found, strict=True)
    return LabelledImage({"image": image}, list(labels), list(scores), [], box.as_boxes(boxes))


def test_a_student_learns_from_a_sample_and_is_set_beside_its_teacher(train, model, tmp_path):
    val = put(tmp_path / "val", labelled_files(range(200, 220)))
    options = {"teacher": model, "sample": 80, "val": val, "epochs": 12, "learning_rate": 0.01}
    result = train(**options)
    asked = table(tmp_path / "out/teacher", "images")
    assert len(asked) == 80 and asked.source.value_counts().between(12, 28).sum() == 4
    assert result.model.trained_on() == set(asked.content_hash)
    teacher, student = result.comparison["teacher"], result.comparison["student"]
    assert teacher.mean_ap == 1 and student.mean_ap > 0.5 and student.images_per_second > 0
    assert result.model.card.teacher == teacher.model and not result.model.card.agreement
    assert "data:image" in Path(result.page).read_text()

    assert train(**options) == result
    with pytest.raises(UsageError, match=r"another training.*training images"):
        train(**options | {"sample": 81})
    assert table(tmp_path / "out/teacher", "images").equals(asked)


def test_a_class_that_is_never_found_stops_the_run_only_if_it_was_named(
    train, worse_model, tmp_path
):
    with pytest.raises(LookonceError, match=r"never found blue.*other words"):
        train(teacher=worse_model, classes="red,blue", sample=20)
    assert not (tmp_path / "out/losses").exists()

    listener = Listener()
    student = train(teacher=worse_model, sample=15, epochs=1, progress=listener).model
    assert student.spec.classes == ("green", "red") and "never found them: blue" in listener.said
    assert len(table(tmp_path / "out/teacher", "images")) == 15
    assert student.card.agreement and not student.card.accuracy and "mAP" not in listener.said


def test_a_videos_end_validates_a_student_of_named_colours(in_process, monkeypatch, tmp_path):
    train_in_process(monkeypatch)
    hub.help_in_process(monkeypatch)
    clip = put(tmp_path / "in", {"a.mp4": video(120)})
    teacher = hub.save_colour_owl(tmp_path / "owl")
    result = pipeline.train(
        clip, tmp_path / "out", find="rose=red, blue", teacher=teacher, epochs=1, **SMALL
    )
    assert result.model.card.prompts == {"rose": "red", "blue": "blue"}
    frames = table(tmp_path / "out/teacher", "frames").merge(table(tmp_path / "out", "images"))
    assert frames.sort_values("seconds").split.tolist() == ["train"] * 11 + ["val"]


def test_large_shards_are_taken_from_every_stretch_of_the_input():
    shards = [Source(Entry(f"{n:04}.tar", 1 << 30, "", 0), Kind.SHARD) for n in range(3200)]
    first, again, other = (sources_to_sample(shards, 1000, seed) for seed in (0, 0, 1))
    assert first == again != other
    assert [int(source.name[:4]) // 100 for source in first] == list(range(32))


def test_each_class_is_cut_between_its_own_noise_and_its_own_objects():
    random = np.random.default_rng(0)
    ranges = {"shy": (0.25, 0.35, 0.05), "bold": (0.7, 0.9, 0.3), "absent": (0.02, 0.05, 0.05)}
    images = [
        seen(*((name, score, [0, 0, 9, 9]) for score in random.uniform([low, 0.02], [high, noise])))
        for name, (low, high, noise) in ranges.items()
        for _ in range(50)
    ]
    cuts = choose_cuts(images)
    assert cuts.keys() == {"shy", "bold"}
    faultless = [seen(("cat", score, [0, 0, 9, 9])) for score in np.linspace(0.55, 1, 99)]
    assert choose_cuts(faultless)["cat"] < 0.55
    assert 0.05 < cuts["shy"] < 0.25 and 0.3 < cuts["bold"] < 0.7


CUTS = dict.fromkeys(["cat", "sofa"], 0.4)
FOUND = seen(
    ("cat", 0.9, [0, 0, 40, 40]),
    ("sofa", 0.5, [0, 0, 40, 41]),
    ("sofa", 0.3, [50, 0, 90, 40]),
    ("cat", 0.3, [5, 5, 20, 20]),
    ("cat", 0.1, [50, 50, 90, 90]),
)


def lesson(truth, label_names=()):
    lessons = Lessons.of([FOUND], CUTS, ["cat", "sofa"], label_names)
    taught = lessons.given_to(Sample("a", "", "", scene(0).png(), truth)).truth
    return [(o.class_name, o.box[0], o.certainty < 0.5) for o in taught.objects]


def test_a_teachers_boxes_become_objects_doubts_or_background():
    ours = Truth((TrueObject("cat", [9, 9, 30, 30]),), model_labelled=True)
    assert lesson(None) == lesson(ours) == [("cat", 0, False), ("sofa", 50, True)]


def test_peoples_labels_win_for_the_classes_that_people_labelled():
    drawn = Truth((TrueObject("couch", [9, 9, 30, 30]), TrueObject("lamp", [1, 1, 9, 9])))
    assert lesson(drawn, ["couch", "lamp", "Cat"]) == [("sofa", 9, False)]
    assert lesson(drawn, ["couch", "lamp"]) == [("sofa", 9, False), ("cat", 0, False)]
    assert lesson(Truth(())) == []


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_student_finds_kangaroos_nearly_as_well_as_its_teacher(ray_cluster, data, tmp_path):
    photos = data / "kangaroo"
    student = pipeline.train(photos / "unlabelled.tar", tmp_path / "roos", find="kangaroo").model
    taught = pipeline.detect(photos / "test.tar", tmp_path / "student", model=student)
    named = pipeline.detect(photos / "test.tar", tmp_path / "teacher", find="kangaroo")
    print(taught.mean_ap(), named.mean_ap())
    assert taught.mean_ap() > named.mean_ap() - 0.02 and taught.precision == "int8"
