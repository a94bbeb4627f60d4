"""Rows go only once their replacement is whole, and the network runs only where it must."""

import os
import shutil
import zipfile
from io import BytesIO

import pandas as pd
import pytest

import pipeline
from pipeline.core.errors import LookonceError, UsageError
from pipeline.results import Output
from pipeline.results.runs import Run
from pipeline.storage import parquet
from pipeline.workflows.detect import UnfinishedError
from pipeline.workflows.nightly import nightly
from tests.support.faults import Death, die_at, fill_disk_after
from tests.support.results import assert_same_results, lasting, table
from tests.support.scenes import labelled_files, put, scene, shard, tar_bytes, voc_xml


def pictures(seeds):
    return {f"{seed:05}.png": scene(seed, 2).png() for seed in seeds}


def labels(seeds):
    return {f"{seed:05}.xml": scene(seed, 2).xml() for seed in seeds}


def stored_zip(files):
    buffer = BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for name, data in files.items():
            zipped.writestr(name, data)
    return buffer.getvalue()


def touch(folder):
    for path in folder.rglob("*.*"):
        os.utime(path, (1e9, 1e9))


def test_a_shard_that_is_damaged_in_a_later_slice_keeps_all_its_rows(
    detect, inputs, out, small_slices
):
    detect(put(inputs, {"a.zip": stored_zip(labelled_files(range(10)))}))
    before = table(out, "detections")
    changed = stored_zip(labelled_files(range(20, 30)))
    place = changed.index(scene(26).png()) + 50
    put(inputs, {"a.zip": changed[:place] + b"?" + changed[place + 1 :]})
    with pytest.raises(UnfinishedError, match=r"a\.zip is cut short or damaged"):
        detect()
    pd.testing.assert_frame_equal(table(out, "detections"), before)
    detect(put(inputs, {"a.zip": changed}))
    assert sorted(table(out, "images").key) == sorted(pictures(range(20, 30)))
    assert not list((out / "_lookonce/staging").rglob("*.*"))


@pytest.mark.parametrize("room", [1, 2, 4, 6])
def test_a_full_disk_while_relabelling_loses_nothing(
    room, detect, inputs, out, worse_model, monkeypatch
):
    detect(put(inputs, labelled_files(range(5))))
    before = table(out, "detections")
    with monkeypatch.context() as patch, pytest.raises(LookonceError, match="No space left"):
        fill_disk_after(room, patch)
        detect(model=worse_model, relabel=True)
    pd.testing.assert_frame_equal(table(out, "detections"), before)


def test_a_killed_relabelling_keeps_the_slices_that_it_finished(
    detect, inputs, out, worse_model, small_slices, monkeypatch
):
    first = detect(put(inputs, {"a.tar": shard(range(12))}))
    with monkeypatch.context() as patch, pytest.raises(Death):
        die_at(14, patch, ["writing"])  # after two slices of four tables and a marker
        detect(model=worse_model, relabel=True)
    assert set(table(out, "images").model) == {first.model}
    second = detect(model=worse_model, relabel=True)
    assert second.tally.images == 4
    assert table(out, "images").model.tolist() == [second.model] * 12


@pytest.mark.parametrize("sharded", [False, True])
def test_labels_that_a_run_is_not_shown_keep_their_scores(
    sharded, detect, inputs, out, tmp_path, worse_model
):
    files = pictures(range(6))
    put(inputs, {"a.tar": tar_bytes(files)} if sharded else files)
    named = put(tmp_path / "labels", labels(range(6)))
    detect(labels=named), detect(labels=named, output=tmp_path / "same")
    assert detect().tally.images == 0
    assert_same_results(out, tmp_path / "same")

    detect(model=worse_model, relabel=True)
    detect(model=worse_model, labels=named, output=tmp_path / "worse")
    assert len(table(out, "matches"))
    assert_same_results(out, tmp_path / "worse")


def test_a_run_on_a_subfolder_leaves_the_scores_of_the_whole_set(detect, inputs, out):
    files = {"data.yaml": b"names: [red, green, blue]"}
    for n in range(4):
        files[f"images/train/cam1/{n}.png"] = scene(n).png()
        files[f"labels/train/cam1/{n}.txt"] = scene(n).yolo()
    whole = detect(put(inputs, files))
    part = detect(inputs / "images/train/cam1")
    assert part.tally.images == 0 and part.mean_ap() == whole.mean_ap() == 1
    assert table(out, "matches").image.nunique() == 4


def test_the_same_bytes_keep_an_earlier_models_boxes(in_process, inputs, out, model, worse_model):
    put(inputs, {"a.tar": shard(range(3)), **labelled_files(range(3, 6))})
    nightly([inputs], out, model=model)
    before = {name: table(out, name) for name in ("images", "detections", "matches")}
    touch(inputs)
    night = nightly([inputs], out, model=worse_model)
    assert (night.status, night.tally.images, night.skipped_images) == ("ok", 0, 6)
    for name, rows in before.items():
        pd.testing.assert_frame_equal(table(out, name), rows)
    assert nightly([inputs], out, model=worse_model).tally.units == 0


def test_an_image_added_to_a_shard_is_the_only_one_labelled(
    detect, inputs, out, tmp_path, small_slices, monkeypatch
):
    detect(put(inputs, {"a.tar": shard(range(1, 10))}))
    monkeypatch.setattr(Run, "night", "2999-01-01")
    assert detect(put(inputs, {"a.tar": shard(range(9))})).tally.images == 1
    assert table(out, "images/night=2999-01-01").key.tolist() == ["00000.png"]
    detect(output=tmp_path / "fresh")
    assert_same_results(out, tmp_path / "fresh")
    assert [len(image.labels) for image in Output(out).images()] == [3] * 9


@pytest.mark.parametrize("keep", [False, True])
def test_a_corrected_label_is_scored_from_the_kept_boxes(
    keep, detect, inputs, out, tmp_path, worse_model
):
    put(inputs, {f"{n}.tar": tar_bytes(pictures(range(3 * n, 3 * n + 3))) for n in range(3)})
    named = put(tmp_path / "labels", labels(range(9)))
    first = detect(labels=named)
    put(named, {"00004.xml": scene(99).xml()})
    run = detect(labels=named, **{"model": worse_model, "keep_existing": True} if keep else {})
    assert (run.tally.images, run.tally.rescored) == (0, 1)
    assert set(table(out, "detections").run) == {first.id}
    detect(labels=named, output=tmp_path / "fresh")
    assert_same_results(out, tmp_path / "fresh")
    pd.testing.assert_frame_equal(lasting(out, "truths"), lasting(tmp_path / "fresh", "truths"))


def test_first_labels_need_the_network_of_the_model_that_made_the_boxes(
    detect, inputs, out, worse_model
):
    first = detect(put(inputs, pictures(range(2))))
    put(inputs, labels([0]))
    kept = detect(model=worse_model, keep_existing=True)
    assert kept.tally.images == 0 and "--relabel scores them" in next(iter(kept.tally.remarks))
    assert detect(model=worse_model, keep_existing=True).tally.units == 0
    assert detect().tally.images == 1
    assert table(out, "matches").model.unique().tolist() == [first.model]


def test_class_names_are_part_of_the_labels(detect, inputs):
    objects = [("crimson" if name == "red" else name, box) for name, box in scene(1).objects]
    files = {"a.png": scene(1).png(), "a.xml": voc_xml(objects)}
    assert "crimson" in dict(objects)
    put(inputs, files | {"b.tar": tar_bytes(files)})
    runs = [detect(class_names=names) for names in (None, {"Crimson": "red"}, None)]
    reds = [r.ap.to_pandas().query("label == 'red'").truths.max() > 0 for r in runs]
    assert reds == [False, True, False]
    assert [run.tally.images for run in runs] == [2, 0, 0]


def test_kept_labels_are_not_renamed_a_second_time(detect, inputs, out, tmp_path, worse_model):
    put(inputs, pictures(range(6)))
    swapped = {"red": "green", "green": "red"}
    detect(labels=put(tmp_path / "labels", labels(range(6))), class_names=swapped)
    before = lasting(out, "truths").label.tolist()
    detect(model=worse_model, relabel=True, class_names=swapped)
    assert "red" in before and lasting(out, "truths").label.tolist() == before


def test_a_linked_folder_is_labelled_once(detect, inputs, out, tmp_path):
    put(inputs / "2027-01-03", labelled_files(range(5)))
    (inputs / "latest").symlink_to("2027-01-03")
    (inputs / "more").symlink_to(put(tmp_path / "elsewhere", labelled_files([5])))
    assert detect().tally.images == 6
    for spelling in (inputs / "latest", inputs / "more", tmp_path / "elsewhere"):
        assert detect(spelling).tally.units == 0

    (inputs / "latest").unlink()
    (inputs / "latest").symlink_to(put(inputs / "2027-01-04", {"00000.png": scene(9).png()}))
    assert detect(inputs / "latest").tally.images == 1
    assert len(table(out, "images")) == 7


def test_a_linked_file_keeps_its_name_and_is_labelled_once(detect, inputs, out, tmp_path):
    put(tmp_path / "blobs", {"0a1b": scene(0).png()})
    (put(inputs, {"a.xml": scene(0).xml()}) / "a.png").symlink_to(tmp_path / "blobs/0a1b")
    assert detect().mean_ap() == 1
    assert detect(tmp_path / "blobs").tally.units == 0
    assert table(out, "images").key.tolist() == ["a.png"]


@pytest.mark.parametrize("name", ["images", "detections", "matches", "truths"])
def test_a_deleted_table_file_is_made_again(name, detect, inputs, out, tmp_path):
    detect(put(inputs, {"a.tar": shard(range(3)), **labelled_files([3, 4])}))
    older = parquet.table_files(f"{out}/{name}")
    detect(put(inputs, {"b.tar": shard([5])}))
    for uri in older:
        os.remove(uri)
    assert "went missing" in detect(inputs / "b.tar").notes[0]
    assert detect().tally.images == 5
    touch(inputs)
    detect(), detect(output=tmp_path / "fresh")
    assert_same_results(out, tmp_path / "fresh")


def test_a_renamed_data_set_is_pointed_out_and_can_be_forgotten(detect, inputs, out, tmp_path):
    put(inputs, {"a.tar": shard(range(3)), **labelled_files([3, 4])})
    assert detect().copies == 0
    renamed = put(shutil.move(inputs, tmp_path / "renamed"), labelled_files([5]))
    run = detect(renamed)
    assert run.copies == 5 and "5 new images have the same bytes" in run.notes[0]

    assert pipeline.forget(out, inputs, dry_run=True).images == 5
    assert len(table(out, "images")) == 11
    assert pipeline.forget(out, inputs).images == 5
    detect(renamed, tmp_path / "fresh")
    assert_same_results(out, tmp_path / "fresh")
    assert table(out, "runs").command.tolist() == ["detect", "detect", "forget"]
    assert (
        detect(put(renamed, {"again.png": scene(5).png(), "new.png": scene(6).png()})).copies == 1
    )


def test_forget_takes_paths_and_globs(detect, place):
    names = ["old [1]/a.png", "old/b.png", "old/deep/c.png", "older/d.png", "e.png", "f.png"]
    source, output = put(f"{place}/in", dict.fromkeys(names, scene(0).png())), f"{place}/out"
    detect(source, output)
    for glob, left in [
        (f"{source}/old [1]", "bcdef"),
        (f"{source}/old/*", "def"),
        ("*/older", "ef"),
        ("*e.png", "f"),
    ]:
        pipeline.forget(output, glob)
        assert "".join(sorted(table(output, "images").key.str[0])) == left
    with pytest.raises(UsageError, match=r"matches no input.*f\.png"):
        pipeline.forget(output, [f"{source}/f.png", f"{source}/typo"])
    assert detect(source, output).tally.images == 5
    with pytest.raises(UsageError, match="holds no results"):
        pipeline.forget(source, "*")


def cameras(inputs):
    """Two folders whose pictures have the same names, and the labels of the first."""
    put(inputs / "cam1", pictures(range(4)))
    put(inputs / "cam2", {name: scene(9).png() for name in pictures(range(4))})
    return [inputs / "cam1", inputs / "cam2"], labels(range(4))


def test_inputs_with_equal_file_names_do_not_share_a_label(detect, inputs, out, tmp_path, model):
    folders, files = cameras(inputs)
    named = put(tmp_path / "labels/cam1", files).parent
    alone = detect(folders[0], tmp_path / "alone", labels=named)
    night = nightly(folders, out, model=model, labels=named)
    assert night.status == "ok" and night.mean_ap() == alone.mean_ap()
    flat = nightly(folders, tmp_path / "flat", model=model, labels=named / "cam1")
    assert "fits both" in flat.problems[0] and flat.mean_ap() is None


def test_a_label_that_two_runs_gave_to_two_pictures_scores_neither(detect, inputs, out, tmp_path):
    folders, files = cameras(inputs)
    named = put(tmp_path / "labels", files)
    alone = detect(folders[0], labels=named)
    for _ in range(2):
        with pytest.raises(UnfinishedError, match=r"fits both .*cam1.*cam2"):
            detect(folders[1], labels=named)
        assert table(out, "ap").empty and len(table(out, "images")) == 8

    shutil.rmtree(named)
    put(named / "cam1", files)
    assert detect(labels=named).mean_ap() == alone.mean_ap()
    assert table(out, "images").label_id.count() == 4
