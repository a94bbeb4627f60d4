"""`pack`: what the shards hold, and what a killed run leaves."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pandas as pd
import pytest

import pipeline
from pipeline import storage
from pipeline.core.errors import LabelError, LookonceError, StorageError, UsageError
from pipeline.core.progress import Progress
from pipeline.storage.local import LocalStore
from pipeline.workflows.nightly import nightly
from tests.support.results import lasting
from tests.support.scenes import (
    COLOURS,
    coco_json,
    labelled_files,
    put,
    scene,
    shard,
    tar_bytes,
    zip_bytes,
)

SMALL = {"shard_mb": 0.002}


class Counting(Progress):
    """Counts the images packed, and interrupts after `most` of them."""

    def __init__(self, most=None):
        self.images, self.most = 0, most

    def advance(self, work, images):
        self.images += images
        if self.images == self.most:
            raise KeyboardInterrupt


def contents(folder):
    return {storage.name_of(e.uri): storage.read(e.uri) for e in storage.list_files(str(folder))}


def member_names(result):
    names = []
    for path in result.shards:
        with tarfile.open(path) as tar:
            names += tar.getnames()
    return names


def interrupted(input, dest, after=25, **options):
    with pytest.raises(KeyboardInterrupt):
        pipeline.pack(input, dest, **SMALL | options, progress=Counting(after))
    return dest


@pytest.fixture
def photos(tmp_path):
    """Every name comes twice, so a resumed run must know the names that are taken."""
    files = labelled_files(range(10)) | {"a.tar": shard(range(10)), "b.tar": shard(range(10, 30))}
    return put(tmp_path / "in", files)


def test_packing_keeps_every_image_and_label(detect, place, tmp_path):
    scenes = {f"{n}.png": scene(n, 3) for n in range(30)}
    coco = {name: shown.png() for name, shown in scenes.items()} | {"l.json": coco_json(scenes)}
    yolo = {
        "0.png": scene(40).png(),
        "0.txt": scene(40).yolo(),
        "classes.txt": "\n".join(COLOURS).encode(),
    }
    put(
        tmp_path / "in",
        {"a.zip": zip_bytes(coco), "b.tar": tar_bytes(yolo), "0.jpg": scene(41).png()},
    )
    result = pipeline.pack(tmp_path / "in", f"{place}/packed", shard_mb=0.004)
    assert (result.images, result.labelled) == (32, 31) and len(result.shards) > 2
    detect(), detect(f"{place}/packed", tmp_path / "again")
    pd.testing.assert_frame_equal(*(lasting(tmp_path / n, "ap") for n in ("out", "again")))


def test_packed_shards_are_even(tmp_path):
    pipeline.pack(
        put(tmp_path / "in", {f"{n}.jpg": bytes(10_000) for n in range(101)}),
        tmp_path / "to",
        shard_mb=0.25,
    )
    sizes = [path.stat().st_size for path in (tmp_path / "to").iterdir()]
    assert len(sizes) == 5 and max(sizes) < 1.1 * min(sizes)


def test_bad_input_leaves_no_shards(tmp_path):
    put(tmp_path / "in", {"a.tar": shard(range(20)), "b.tar": b"cut"})
    with pytest.raises(LookonceError, match=r"b\.tar"):
        pipeline.pack(tmp_path / "in", tmp_path / "to", **SMALL)
    assert not list((tmp_path / "to").iterdir())


def test_members_are_named_by_their_path_under_the_input(tmp_path):
    put(tmp_path, {"far/away/a.png": scene(0).png(), "in/x/b.png": scene(1).png()})
    (tmp_path / "in/latest").symlink_to(tmp_path / "far/away")
    result = pipeline.pack(tmp_path / "in", tmp_path / "to")
    assert member_names(result) == ["latest/a.png", "x/b.png"]


def test_a_killed_pack_carries_on(photos, tmp_path):
    program = """if True:
        import os, signal, sys, pipeline
        from pipeline.core.progress import Progress
        class Killing(Progress):
            left = 25
            def advance(self, work, images):
                self.left -= images
                self.left or os.kill(os.getpid(), signal.SIGKILL)
        pipeline.pack(*sys.argv[1:], shard_mb=0.002, progress=Killing())
    """
    killed = subprocess.run([sys.executable, "-c", program, photos, tmp_path / "to"])
    assert killed.returncode == -signal.SIGKILL
    again = Counting()
    resumed = pipeline.pack(photos, tmp_path / "to", **SMALL, progress=again)
    whole = pipeline.pack(photos, tmp_path / "whole", **SMALL)
    assert contents(tmp_path / "to") == contents(tmp_path / "whole")
    assert sorted(os.listdir(tmp_path / "to")) == [Path(uri).name for uri in whole.shards]
    assert resumed.notes == whole.notes and "40 label files" in whole.notes[0]
    assert (resumed.images, resumed.labelled) == (40, 40) and 15 <= again.images < 25


def test_a_pack_carries_on_in_object_storage_and_within_a_long_shard(bucket, tmp_path):
    put(tmp_path / "in", {"a.tar": tar_bytes({f"{n}.jpg": bytes(600) for n in range(1100)})})
    again, size = Counting(), {"shard_mb": 0.32}
    interrupted(tmp_path / "in", f"{bucket}/to", 1090, **size)
    pipeline.pack(tmp_path / "in", f"{bucket}/to", **size, progress=again)
    pipeline.pack(tmp_path / "in", tmp_path / "whole", **size)
    assert contents(f"{bucket}/to") == contents(tmp_path / "whole") and again.images < 500


def test_a_fault_at_any_write_never_passes_for_a_whole_pack(monkeypatch, photos, tmp_path):
    size = {"shard_mb": 0.03}
    pipeline.pack(photos, tmp_path / "whole", **size)
    whole = contents(tmp_path / "whole")

    def failing(method):
        def call(*arguments):
            if next(calls) >= working:
                raise StorageError("The disk is gone.")
            return method(*arguments)

        return call

    for working in itertools.count():
        dest, calls = tmp_path / str(working), itertools.count()
        with monkeypatch.context() as patch:
            patch.setattr(LocalStore, "writing", failing(LocalStore.writing))
            patch.setattr(LocalStore, "delete", failing(LocalStore.delete))
            try:
                pipeline.pack(photos, dest, **size)
                break
            except StorageError:
                pass
        shutil.rmtree(dest / "_lookonce", ignore_errors=True)  # the lease of this live process
        with pytest.raises(UsageError, match=r"unfinished pack|no files"):
            pipeline.pack(dest, tmp_path / "copy")
        pipeline.pack(photos, dest, **size)
        assert contents(dest) == whole
    assert working > 5


@pytest.mark.parametrize("change", ["add", "remove", "edit image", "edit label", "size", "exclude"])
def test_a_resumed_pack_is_of_the_input_as_it_is_now(change, photos, tmp_path):
    interrupted(photos, tmp_path / "to", 38)
    edits = {
        "add": {"0.tar": shard(range(50, 55))},
        "edit image": {"00000.png": scene(77).png()},
        "edit label": {"00000.xml": scene(77).xml()},
    }
    put(photos, edits.get(change, {}))
    if change == "remove":
        (photos / "b.tar").unlink()
    options = SMALL | {"size": {"shard_mb": 1}, "exclude": {"exclude": ["a.tar"]}}.get(change, {})
    for name in ("to", "whole"):
        pipeline.pack(photos, tmp_path / name, **options)
    assert contents(tmp_path / "to") == contents(tmp_path / "whole")


def test_a_resumed_pack_still_says_what_it_left_out(photos, tmp_path):
    put(
        photos,
        {"0.tar": tar_bytes({"a.png": scene(0).png(), "a.xml": scene(0).xml()[:99], "b.doc": b""})},
    )
    interrupted(photos, tmp_path / "to")
    resumed, whole = (pipeline.pack(photos, tmp_path / n, **SMALL) for n in ("to", "whole"))
    assert (resumed.notes, resumed.remarks) == (whole.notes, whole.remarks)
    assert "a.xml" in str(resumed.notes) and resumed.remarks == {"a .doc file was skipped": 1}


def test_a_label_that_fits_two_pictures_is_refused_across_a_resume(tmp_path):
    first = {"a.png": scene(0).png()} | {f"{n}.jpg": bytes(9000) for n in range(9)}
    put(tmp_path / "in", {"1.tar": tar_bytes(first), "2.tar": tar_bytes({"a.png": scene(1).png()})})
    labels = put(tmp_path / "labels", {"a.xml": scene(0).xml()})
    interrupted(tmp_path / "in", tmp_path / "to", 8, labels=labels)
    with pytest.raises(LabelError, match="fits both"):
        pipeline.pack(tmp_path / "in", tmp_path / "to", labels=labels, **SMALL)


def test_an_unfinished_pack_is_refused_by_every_path(detect, model, photos, place, tmp_path):
    dest = interrupted(photos, f"{place}/sets/to")
    paths = [dest, f"{place}/sets", f"{dest}/shard-000000.tar", f"{dest}/*.tar"]
    paths += [f"{place}/sets/*/shard-{{000000..000001}}.tar"]
    if storage.is_remote(place):
        paths += [f"{dest}/shard-", f"{dest}/shard"]
    else:
        (tmp_path / "links").mkdir()
        (tmp_path / "links/x.tar").symlink_to(f"{dest}/shard-000000.tar")
        (tmp_path / "sets/folder").symlink_to(dest)
        paths += [tmp_path / "links", tmp_path / "sets/folder"]
    for path in paths:
        with pytest.raises(UsageError, match="unfinished pack"):
            detect(path)
    for command in (pipeline.pack, pipeline.train):
        with pytest.raises(UsageError, match="unfinished pack"):
            command(dest, tmp_path / "next")
    assert "unfinished pack" in nightly([dest], tmp_path / "out", model=model).problems[0]

    pipeline.pack(photos, dest, **SMALL)
    assert detect(dest).tally.images == 40


def test_pack_replaces_nothing_that_is_not_its_own(photos, tmp_path):
    before = contents(interrupted(photos, tmp_path / "to"))
    with pytest.raises(UsageError, match="unfinished pack of"):
        pipeline.pack(photos / "a.tar", tmp_path / "to")
    assert contents(tmp_path / "to") == before
    assert json.loads(before["UNFINISHED-PACK.json"])["input"] == str(photos)
    pipeline.pack(photos, tmp_path / "to")
    with pytest.raises(UsageError, match="already holds"):
        pipeline.pack(photos, tmp_path / "to")


def test_the_first_releases_packs_are_the_same_and_still_read(released, detect, photos, tmp_path):
    program = "import sys, pipeline; pipeline.pack(*sys.argv[1:], shard_mb=0.002)"
    released(program, photos, tmp_path / "old")
    pipeline.pack(photos, tmp_path / "new", **SMALL)
    assert contents(tmp_path / "old") == contents(tmp_path / "new")
    assert detect(tmp_path / "old").tally.labelled == 40
