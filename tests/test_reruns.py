"""Each image is in OUTPUT exactly once, and a rerun does only what is new."""

import os
import shutil
import threading

import pytest

from pipeline.core.errors import StorageError, UsageError
from pipeline.core.progress import SILENT
from pipeline.results import Output
from pipeline.results.runs import Run
from pipeline.storage import lease, local, parquet
from pipeline.workflows.detect import UnfinishedError
from tests.support.faults import CHANGES, Death, die_at
from tests.support.results import assert_same_results, lasting, table
from tests.support.scenes import labelled_files, put, scene, shard, tar_bytes


def test_a_rerun_labels_only_what_is_new_or_changed(detect, place):
    source, output = f"{place}/in", f"{place}/out"
    put(source, {"a.tar": shard(range(5)), **labelled_files(range(5, 10))})
    assert detect(source, output).tally.images == 10
    assert detect(source, output).tally.images == 0
    for change in (
        labelled_files([10]),
        {"00006.png": scene(60).png()},
    ):
        put(source, change)
        assert detect(source, output).tally.images == 1
    run = detect(put(source, {"00007.xml": scene(70).xml()}), output)
    assert (run.tally.images, run.tally.rescored) == (0, 1)
    detect(source, f"{place}/fresh")
    assert_same_results(output, f"{place}/fresh")
    assert table(output, "runs").images.tolist() == [10, 0, 1, 1, 0]


def test_a_shorter_shard_leaves_no_stale_rows_on_any_night(
    detect, inputs, out, small_slices, monkeypatch
):
    detect(put(inputs, {"a.tar": shard(range(10))}))
    monkeypatch.setattr(Run, "night", "2999-01-01")
    detect(put(inputs, {"a.tar": shard([20, 21])}))
    assert table(out, "images").key.tolist() == ["00020.png", "00021.png"]
    assert len(table(out, "detections/night=2999-01-01")) == len(table(out, "detections")) == 6


def test_rows_of_vanished_inputs_stay_even_when_a_neighbour_changes(detect, inputs, out):
    detect(put(inputs, labelled_files(range(3))))
    (inputs / "00000.png").unlink()
    detect(put(inputs, {"00001.png": scene(9).png()}))
    assert sorted(table(out, "images").key) == ["00000.png", "00001.png", "00002.png"]


def test_overlapping_inputs_and_other_spellings_add_nothing(detect, inputs, out, tmp_path):
    detect(put(inputs, labelled_files(range(4))) / "00001.png")
    (tmp_path / "latest").symlink_to(inputs)
    assert detect(tmp_path / "latest").tally.images == 3
    assert detect(f"{inputs}/../in/*.png").tally.images == 0
    assert table(out, "images").image.is_unique


def test_an_output_under_its_input_is_not_read(detect, inputs):
    put(inputs, labelled_files(range(2)))
    assert [detect(inputs, inputs / "out").tally.units for _ in range(2)] == [1, 0]


def test_another_split_of_a_shard_adds_to_the_first(detect, inputs, out):
    files = labelled_files(range(4)) | {"val.txt": b"00000", "test.txt": b"00001\n00002"}
    put(inputs, {"a.tar": tar_bytes(files)})
    detect(split="val"), detect(split="test")
    assert sorted(table(out, "images").key) == ["00000.png", "00001.png", "00002.png"]
    assert detect(split="val").tally.images == 0


def test_other_labels_are_never_mixed_in_by_surprise(detect, inputs, out, worse_model):
    first = detect(put(inputs, {"a.tar": shard([0]), "gone.tar": shard([1])}))
    (inputs / "gone.tar").unlink()
    put(inputs, {"b.tar": shard([2])})
    for change in ({"model": worse_model}, {"min_score": 0.5}):
        with pytest.raises(UsageError, match=r"--relabel.*--keep-existing"):
            detect(**change)

    second = detect(model=worse_model, keep_existing=True)
    assert lasting(out, "images").model.tolist() == [first.model, second.model, first.model]
    assert set(table(out, "ap").model) == {first.model, second.model}
    third = detect(model=worse_model, relabel=True)
    assert lasting(out, "images").model.tolist() == [second.model, second.model, first.model]
    assert third.tally.images == 1 and "could not reach 1 image" in third.notes[0]


def test_precision_and_workers_are_not_changes(detect, inputs):
    detect(put(inputs, labelled_files([0])))
    assert detect(precision="fp32", workers=3).tally.images == 0


def test_a_dry_run_writes_nothing(detect, inputs, out):
    run = detect(put(inputs, {"a.tar": shard([0])}), dry_run=True)
    assert "Would label 1 file" in run.notes[0] and not out.exists()


def test_only_retry_errors_tries_a_failed_image_again(detect, inputs, out):
    detect(put(inputs, labelled_files(range(3)) | {"bad.png": b"no"}))
    assert [detect(retry_errors=retry).tally.images for retry in (False, True, True)] == [0, 1, 1]
    assert table(out, "images").status.value_counts().to_dict() == {"ok": 3, "error": 1}


def test_a_bad_shard_stays_unfinished_and_keeps_its_earlier_rows(detect, inputs, out):
    detect(put(inputs, {"a.tar": shard([0, 1])}))
    put(inputs, {"a.tar": shard([2, 3])[:2048], "b.tar": shard([4])})
    for _ in range(2):
        with pytest.raises(UnfinishedError, match=r"a\.tar is cut short"):
            detect()
    assert sorted(table(out, "images").key) == ["00000.png", "00001.png", "00004.png"]
    assert detect(exclude=["a.tar"]).status == "ok"
    assert table(out, "runs").status.tolist() == ["ok", "failed", "failed", "ok"]


def test_one_bad_label_file_holds_back_only_its_own_image(detect, inputs, out):
    put(inputs, labelled_files(range(3)) | {"00001.xml": b"<annotation>"})
    with pytest.raises(UnfinishedError, match=r"00001\.xml"):
        detect(labels=inputs)
    assert sorted(table(out, "images").key) == ["00000.png", "00002.png"]
    assert detect(put(inputs, {"00001.xml": scene(1).xml()}), labels=inputs).tally.images == 1


def test_too_many_bad_images_fail_the_run(detect, inputs, out):
    put(inputs, labelled_files(range(6)) | {f"bad{n}.jpg": b"" for n in range(4)})
    with pytest.raises(UnfinishedError, match=r"4 of 10 images.*Most often, the file is empty"):
        detect()
    assert len(table(out, "images")) == 10


@pytest.mark.parametrize("relabel", [False, True])
def test_dying_before_any_write_or_delete_is_recovered_from(
    detect, inputs, tmp_path, small_slices, monkeypatch, worse_model, relabel
):
    before = {"a.tar": shard(range(9)), **labelled_files(range(10, 16))}
    after = {
        "a.tar": shard([20, *range(3, 8)]),
        "00011.png": scene(30).png(),
        "00012.xml": scene(32).xml(),
        **labelled_files([31]),
    }
    options = {"model": worse_model, "relabel": True} if relabel else {}
    detect(put(inputs, before), tmp_path / "start")
    detect(put(inputs, after), tmp_path / "expected", **options)

    for fatal_step in range(1, 200):
        output = shutil.copytree(tmp_path / "start", tmp_path / f"died-{fatal_step}")
        with monkeypatch.context() as patch:
            patch.setattr(Run, "night", "2998-01-01")
            die_at(fatal_step, patch, CHANGES)
            try:
                detect(output=output, **options)
                break
            except Death:
                pass
        assert table(output, "images").image.is_unique
        detect(output=output, **options)
        assert_same_results(output, tmp_path / "expected")
    assert 20 < fatal_step < 199


def test_a_full_disk_leaves_a_resumable_output(detect, inputs, out, monkeypatch):
    put(inputs, {"a.tar": shard([0]), "b.tar": shard([1])})
    room = iter([True] * 9)  # enough for the first shard and part of the second

    def fsync(_descriptor):
        if not next(room, False):
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        detect()
    assert detect().tally.images == 1
    assert len(table(out, "detections")) == 6


def test_a_second_run_waits_for_the_first(place):
    order = []

    def second():
        with lease.exclusive(place, SILENT):
            order.append("second")

    with lease.exclusive(place, SILENT):
        waiting = threading.Thread(target=second)
        waiting.start()
        waiting.join(0.5)
        order.append("first")
    waiting.join()
    assert order == ["first", "second"]


def test_a_run_that_went_silent_on_another_machine_is_replaced_and_knows_it(tmp_path):
    stale = (
        put(tmp_path, {"_lookonce/leases/elsewhere-1-a": b""}) / "_lookonce/leases/elsewhere-1-a"
    )
    os.utime(stale, (0, 0))
    with lease.exclusive(str(tmp_path), SILENT), pytest.raises(StorageError, match="took over"):
        lease.check_held(str(stale))


def test_planning_makes_no_request_per_unit(detect, inputs, out, small_slices, monkeypatch):
    detect(put(inputs, labelled_files(range(80))))
    assert len(Output(out).units) == 20
    reads, real = [], local.LocalStore.read
    monkeypatch.setattr(
        local.LocalStore, "read", lambda *given: reads.append(given) or real(*given)
    )
    detect()
    assert sum(str(out) in uri for _, uri, _ in reads) == 2  # the ledger and `ap`
    assert len(reads) < 20


def test_tables_from_a_later_version_are_refused(detect, inputs, out):
    detect(put(inputs, labelled_files([0])))
    uri = f"{out}/_lookonce/ledger.parquet"
    parquet.write_table(
        uri,
        parquet.read_table(uri, supported=2).replace_schema_metadata(
            {"lookonce.format_version": "3"}
        ),
    )
    with pytest.raises(UsageError, match="Upgrade lookonce"):
        detect()
