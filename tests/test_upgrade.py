"""An OUTPUT that the first release wrote, with its own code, carries on."""

import json
import os
import shutil

import pandas as pd
import pytest

from pipeline.results import Output
from tests.support.results import assert_same_results, table
from tests.support.scenes import labelled_files, put, scene, shard, tar_bytes

#: Labels each (input, output, options), and may die before the write or delete of a given number.
FIRST_RELEASE = """
    import contextlib, itertools, json, os, shutil, sys
    import pipeline
    from pipeline.distributed import cluster, labelling, pools
    from pipeline.formats import slices, sources
    from pipeline.labelling.labeller import Labeller
    from pipeline.model.engines import create_engine
    from pipeline.storage.local import LocalStore
    from tests.support.models import save_colour_model

    def label_here(tasks, job, model, pool, precision, progress):
        return map(Labeller(job, create_engine(model, "cpu", precision, 1)).label, tasks)

    save_colour_model(sys.argv[1])
    labelling.label_on_cluster = label_here
    cluster.connected = lambda verbose: contextlib.nullcontext()
    pools.measure_capacity = lambda: pools.Capacity([2], 0, 0, False)
    slices.SLICE_IMAGES = sources.GROUP_FILES = 4

    class Death(BaseException):
        pass

    def mortal(real):
        def call(self, target):
            if "/leases/" not in str(target) and next(steps) >= fatal_step:
                raise Death
            return real(self, target)
        return call

    LocalStore.writing, LocalStore.delete = mortal(LocalStore.writing), mortal(LocalStore.delete)
    for source, output, fatal_step, options in json.loads(sys.argv[2]):
        steps = itertools.count(1)
        with contextlib.suppress(Death):
            pipeline.detect(source, output, model=sys.argv[1], **options)
"""
NEVER = 10**6
DEATHS = range(3, 30, 3)


@pytest.fixture(scope="module")
def old(released, tmp_path_factory):
    """A folder of inputs, and of the model and OUTPUTs that the first release made."""
    root = tmp_path_factory.mktemp("first-release")
    put(root / "in", {"a.tar": shard(range(10), 2), **labelled_files(range(10, 16), 2)})
    put(root / "dated/2027-01-03", labelled_files(range(5)))
    (root / "dated/latest").symlink_to("2027-01-03")
    (root / "links").mkdir()
    (root / "links/set").symlink_to(root / "in")
    put(root / "bare", {"a.tar": tar_bytes({"0.png": scene(0).png()}), "1.png": scene(1).png()})
    put(root / "labels", {f"{n}.xml": scene(n).xml() for n in range(2)})
    relabel = {"min_score": 0.6, "relabel": True}
    runs = [
        ("in", "finished", NEVER, {}),
        ("dated", "doubled", NEVER, {}),
        ("links", "linked", NEVER, {}),
        ("bare", "named", NEVER, {"labels": str(root / "labels")}),
        *(("in", f"died-{step}", step, {}) for step in DEATHS),
        *(("in", f"relabelled-{step}", NEVER, {}) for step in DEATHS),
        *(("in", f"relabelled-{step}", step, relabel) for step in DEATHS),
    ]
    whole = [(str(root / source), str(root / output), *rest) for source, output, *rest in runs]
    released(FIRST_RELEASE, root / "model", json.dumps(whole))
    return root


@pytest.fixture
def model(old, small_slices):
    """As the first release saved it, with slices as small as it was given."""
    return old / "model"


def test_a_finished_output_is_read_and_nothing_is_redone(old, detect, out):
    shutil.copytree(old / "finished", out)
    assert sum(len(image.labels) for image in Output(out).images()) == len(table(out, "detections"))
    run = detect(old / "in")
    assert (run.tally.units, run.skipped_images) == (0, 16)
    assert_same_results(out, old / "finished")
    assert detect(old / "bare", old / "named", labels=old / "labels").tally.units == 0


def test_a_half_finished_output_is_finished(old, detect, monkeypatch):
    monkeypatch.setattr("pipeline.inputs.shards.SLICE_IMAGES", 3)  # as when masks are skipped
    done = set()
    for step in DEATHS:
        output = old / f"died-{step}"
        before = sum(unit.images for unit in Output(output).units)
        assert detect(old / "in", output).tally.images == 16 - before
        assert_same_results(output, old / "finished")
        done.add(before)
    assert len(done) > 3


def test_a_half_finished_relabelling_is_finished(old, detect, out):
    detect(old / "in", min_score=0.6)
    for step in DEATHS:
        output = old / f"relabelled-{step}"
        before = sum(unit.images for unit in Output(output).units if unit.min_score == 0.6)
        assert detect(old / "in", output, min_score=0.6, relabel=True).tally.images == 16 - before
        assert_same_results(output, out)


def test_rows_that_were_reached_through_a_link_are_recognised(old, detect, out):
    shutil.copytree(old / "linked", out)
    for spelling in ("links", "in", "links/set"):
        assert detect(old / spelling).tally.units == 0
    pd.testing.assert_frame_equal(table(out, "images"), table(old / "linked", "images"))


def test_rows_that_a_link_had_doubled_become_single(old, detect, out):
    shutil.copytree(old / "doubled", out)
    assert len(table(out, "images")) == 10
    assert detect(old / "dated").tally.units == 0
    detect(old / "dated", old / "single")
    assert_same_results(out, old / "single")


def test_its_images_are_scored_again_from_their_boxes(old, detect, out, tmp_path):
    shutil.copytree(old / "finished", out)
    named = put(tmp_path / "labels", {f"{n:05}.xml": scene(n + 1).xml() for n in range(16)})
    run = detect(old / "in", labels=named)
    assert (run.tally.images, run.tally.rescored) == (0, 16)
    detect(old / "in", tmp_path / "fresh", labels=named)
    assert_same_results(out, tmp_path / "fresh")


def test_a_file_touched_behind_a_link_is_not_doubled(old, detect, out):
    shutil.copytree(old / "linked", out)
    path = old / "in/00010.png"
    times = path.stat().st_atime_ns, path.stat().st_mtime_ns
    os.utime(path, (1e9, 1e9))
    try:
        assert detect(old / "links").tally.images == detect(old / "in").tally.images == 0
    finally:
        os.utime(path, ns=times)
    assert len(table(out, "images")) == 16
