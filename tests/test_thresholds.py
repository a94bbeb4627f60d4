"""`calibrate`, the verdicts that follow from it, and the flag on a run that is unlike it."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import pipeline
from pipeline.cli.review_summaries import show_thresholds
from pipeline.core.digest import content_hash
from pipeline.core.errors import UsageError
from pipeline.metrics.matching import Outcome
from pipeline.metrics.prevalence import Prevalence, differences
from pipeline.metrics.thresholds import fit_thresholds, load_thresholds
from pipeline.results import Output
from pipeline.storage.parquet import BOX_COLUMNS
from tests.support.models import save_colour_model
from tests.support.results import lasting, table
from tests.support.scenes import encoded, labelled_files, put, scene, shard, voc_xml


def test_thresholds_give_verdicts_without_running_the_network(detect, tmp_path, worse_model):
    detect(put(tmp_path / "in", {"a.tar": shard(range(150), 3)}))
    before = lasting(tmp_path / "out", "detections")
    assert before.verdict.isna().all()
    accepted = []
    for target in (0.7, 0.95):
        pipeline.calibrate(tmp_path / "out", tmp_path / "t.json", target_precision=target)
        assert detect(thresholds=tmp_path / "t.json").tally.images == 0
        rows = table(tmp_path / "out", "detections").query("verdict == 'accept'")
        judged = rows.merge(table(tmp_path / "out", "matches"), on=["image", "label", *BOX_COLUMNS])
        assert target <= (judged.outcome == "correct").mean() < target + 0.1
        accepted.append(len(rows))
    assert accepted[0] > accepted[1] > 100

    detect(output=tmp_path / "fresh", thresholds=tmp_path / "t.json")
    pd.testing.assert_frame_equal(*(lasting(tmp_path / n, "detections") for n in ("out", "fresh")))
    exported = pipeline.export(
        tmp_path / "out", tmp_path / "e", format="coco", accepted_only=True, images=False
    )
    assert exported.boxes == accepted[1]
    with pytest.raises(UsageError, match="was fitted for"):
        detect(output=tmp_path / "other", model=worse_model, thresholds=tmp_path / "t.json")


def test_few_matches_are_pooled_and_cannot_promise_much(detect, tmp_path):
    detect(put(tmp_path / "in", labelled_files(range(10))))
    for target, reachable in ((0.9, True), (0.99, False)):
        fits = pipeline.calibrate(
            tmp_path / "out", tmp_path / "t", target_precision=target
        ).classes.values()
        assert [(fit.pooled, fit.threshold is not None) for fit in fits] == [(True, reachable)] * 3


def test_calibration_leaves_out_what_the_model_was_trained_on(detect, tmp_path):
    seen = [content_hash(scene(n).png()) for n in range(6)]
    model = save_colour_model(tmp_path / "m", trained_on=seen)
    detect(put(tmp_path / "in", labelled_files(range(6))), model=model)
    with pytest.raises(UsageError, match="trained on every"):
        pipeline.calibrate(tmp_path / "out", tmp_path / "t")
    detect(put(tmp_path / "in", labelled_files(range(6, 10))), model=model)
    assert pipeline.calibrate(tmp_path / "out", tmp_path / "t").images == 4


def test_thresholds_hold_on_photos_that_they_were_not_fitted_on(dev_output):
    held, figures = Output(dev_output), []
    model, hashes = (
        held.latest_model(),
        np.sort(table(dev_output, "images").content_hash.to_numpy()),
    )
    for seed in range(20):
        one, other = np.split(np.random.default_rng(seed).permutation(hashes), 2)
        fits = fit_thresholds(held.ranking(model, set(other)), model, 0.9, 0.2).classes
        unseen = held.ranking(model, set(one)).classes
        outcomes = np.concatenate(
            [
                own.predictions.outcome[own.predictions.score >= (fits[name].threshold or 2)]
                for name, own in unseen.items()
            ]
        )
        right, truths = (
            (outcomes == Outcome.CORRECT).sum(),
            sum(len(own.truth_images) for own in unseen.values()),
        )
        figures.append([right / (outcomes != Outcome.IGNORED).sum(), right / truths])
    precision, recall = np.mean(figures, 0)
    print(precision, recall)
    assert precision >= 0.88 and recall >= 0.35


def square(colour):
    picture = Image.new("RGB", (160, 96))
    picture.paste(colour, (0, 0, 40, 24))
    return encoded(picture)


def test_a_pooled_class_whose_own_boxes_miss_the_target_goes_to_review(detect, tmp_path, capsys):
    files = {}
    for name, colour, right, wrong in (("red", 0, 29, 0), ("green", 1, 29, 0), ("blue", 2, 4, 2)):
        for n in range(right + wrong):
            objects = [(name, [0, 0, 40, 24])] * (n < right)
            picture = square(tuple((200 + n) * (channel == colour) for channel in range(3)))
            files |= {f"{name}{n}.png": picture, f"{name}{n}.xml": voc_xml(objects)}
    detect(put(tmp_path / "in", files))
    show_thresholds(pipeline.calibrate(tmp_path / "out", tmp_path / "t"))
    printed = capsys.readouterr().out
    assert "only together" in printed and "rule out 90.0% for blue (66.7%)" in printed
    detect(thresholds=tmp_path / "t")
    verdicts = table(tmp_path / "out", "detections").groupby("label").verdict.agg(set).to_dict()
    assert verdicts == {"red": {"accept"}, "green": {"accept"}, "blue": {"review"}}


def test_a_run_that_is_unlike_the_calibration_set_is_flagged(detect, tmp_path):
    detect(put(tmp_path / "in", {"a.tar": shard(range(100))}))
    pipeline.calibrate(tmp_path / "out", tmp_path / "t")
    alike = put(tmp_path / "alike", {"a.tar": shard(range(100, 140))})
    unlike = put(tmp_path / "unlike", {f"{n}.png": square((200 + n, 0, 0)) for n in range(40)})
    for n, options in enumerate([{}, {"min_score": 0.75}, {"classes": "blue"}]):
        options["thresholds"] = tmp_path / "t"
        assert detect(alike, tmp_path / f"alike-{n}", **options).flags == []
        [flag] = detect(unlike, tmp_path / f"unlike-{n}", **options).flags
        assert "unlike the 100 images" in flag and "blue in 0% of them" in flag

    detect(unlike, tmp_path / "later")
    assert detect(unlike, tmp_path / "later", thresholds=tmp_path / "t").status == "flagged"
    assert table(tmp_path / "later", "runs").status.tolist() == ["ok", "flagged"]


def test_other_photos_of_the_calibration_set_are_hardly_ever_flagged(dev_output):
    held, flagged = Output(dev_output), 0
    model, hashes = held.latest_model(), np.sort(table(dev_output, "images").content_hash)
    for seed in range(40):
        run, rest = np.split(
            np.random.default_rng(seed).permutation(hashes), [(20, 40, 250)[seed % 3]]
        )
        sides = (Prevalence.of_ranking(held.ranking(model, set(out)), 0.2) for out in (rest, run))
        flagged += any(differences(*sides))
    assert flagged == 0


def test_photos_of_another_subject_are_flagged(dev_output, in_process, data, tmp_path):
    pipeline.calibrate(dev_output, tmp_path / "t")
    run = pipeline.detect(data / "kangaroo/test.tar", tmp_path / "out", thresholds=tmp_path / "t")
    print(run.flags)
    assert "unlike the 500 images" in run.flags[0]


def test_the_first_releases_thresholds_keep_their_verdicts(released, detect, tmp_path):
    run = detect(put(tmp_path / "in", labelled_files(range(30))))
    program = """
        import sys
        from pipeline.metrics.thresholds import ClassThreshold, Thresholds
        fit = ClassThreshold(threshold=0.7, precision=1.0, recall=0.5, accepted=9, pooled=True)
        old = Thresholds(model=sys.argv[1], target_precision=0.9, images=9, classes={"red": fit})
        old.save(sys.argv[2])
        print(old.version)
    """
    version = released(program, run.model, tmp_path / "t").strip()
    assert load_thresholds(tmp_path / "t", run.model).version == version
    assert detect(thresholds=tmp_path / "t").flags == []
    rows = table(tmp_path / "out", "detections")
    assert (rows.verdict == "accept").equals((rows.label == "red") & (rows.score >= 0.7))


@pytest.mark.parametrize("edit", [{"images": 0}, {"showing": {"red": [1]}}, {"min_score": "x"}])
def test_damaged_statistics_are_refused(edit, detect, tmp_path):
    detect(put(tmp_path / "in", labelled_files(range(5))))
    pipeline.calibrate(tmp_path / "out", tmp_path / "t")
    saved = json.loads((tmp_path / "t").read_text())
    saved["calibration_set"] |= edit
    (tmp_path / "t").write_text(json.dumps(saved))
    with pytest.raises(UsageError, match="no usable thresholds"):
        detect(thresholds=tmp_path / "t")
