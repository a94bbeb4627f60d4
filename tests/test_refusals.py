"""What `detect` refuses or sets aside, and what that leaves in OUTPUT."""

import json
import os

import pytest

from pipeline import storage
from pipeline.core.errors import NothingFoundError, UsageError
from pipeline.inputs.finding import find_input
from pipeline.workflows.detect import UnfinishedError
from pipeline.workflows.nightly import nightly
from tests.support.results import table
from tests.support.scenes import labelled_files, put, scene, tar_bytes

SECRETS = [
    "s3://AKIAKEY:hunter2@bucket/labels",
    "s3://AKIAKEY:hun/ter2+hunter2@bucket/labels",
    "s3://bucket/labels.json?X-Amz-Credential=AKIAKEY&X-Amz-Signature=hunter2",
    "https://bucket.example/labels.json?sv=2024&sig=hunter2",
    "https://AKIAKEY:hunter2@bucket.example:8443/labels.json",
]


@pytest.mark.parametrize("address", SECRETS)
@pytest.mark.parametrize("setting", ["labels", "thresholds", "model", "exclude"])
def test_no_secret_reaches_a_table(setting, address, in_process, inputs, out, model):
    put(inputs, {"notes.pdf": b"x"})
    nightly([inputs], out, **{"model": model, setting: address})
    [row] = table(out, "runs").to_dict("records")
    assert "bucket" in json.dumps(json.loads(row["settings"])[setting])
    for text in (str(row), (out / "report.html").read_text()):
        assert "hunter2" not in text and "AKIAKEY" not in text


@pytest.mark.parametrize("address", ["s3://b/a@2x.png", "s3://b/12:30@home/a?.png", "/a/b:c@d?e=f"])
def test_ordinary_names_hold_no_secret(address):
    assert storage.without_secrets(address) == storage.resolve(address) == address


def test_an_empty_prefix_does_not_stand_for_its_neighbours(bucket):
    png = scene(0).png()
    put(bucket, {"incoming-archive/a.png": png, "dev-0.png": png, "dev-1/b.png": png})
    for empty in ("incoming/", "incoming", "dev-/"):
        with pytest.raises(NothingFoundError):
            find_input(f"{bucket}/{empty}")
    assert len(find_input(f"{bucket}/dev-").sources) == 2
    assert len(find_input(f"{bucket}/dev").sources) == 1


@pytest.fixture
def forbid(monkeypatch):
    """Make folders unreadable, which file modes cannot do for root."""
    forbidden, real = set(), os.scandir

    def scandir(path):
        if path in forbidden:
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    return lambda folder: forbidden.add(str(put(folder, {"x.png": b"x"})))


def test_an_unreadable_folder_holds_back_nothing_else(detect, inputs, out, forbid):
    put(inputs, labelled_files(range(2)))
    forbid(inputs / "lost+found")
    assert detect().tally.images == 2

    forbid(inputs / "private.old")
    assert detect(exclude=["private.old"]).status == "ok"
    for spelling in (inputs, inputs / "**/*.png"):
        with pytest.raises(UnfinishedError, match=r"private\.old: Permission denied"):
            detect(spelling)
    assert detect(inputs / "*.png").status == "ok"


def test_a_link_to_itself_holds_back_nothing_else(detect, inputs, out):
    (put(inputs, labelled_files(range(2))) / "loop").symlink_to("loop")
    with pytest.raises(UnfinishedError, match="loop: Too many levels"):
        detect()
    assert len(table(out, "images")) == 2
    assert detect(exclude=["loop"]).status == "ok"


def test_a_refused_run_is_never_recorded_as_ok(detect, inputs, out):
    with pytest.raises(UsageError, match="holds no images"):
        detect(put(inputs, {"a.tar": tar_bytes({"notes.txt": b"x"})}))
    with pytest.raises(UsageError, match="fp16 runs on GPUs"):
        detect(put(inputs, labelled_files([0])), precision="fp16")
    assert table(out, "runs").status.tolist() == ["failed", "failed"]


@pytest.mark.parametrize("theirs", ["images/cat.jpg", "runs/detect/train/args.yaml", "ap/a.csv"])
def test_a_folder_of_someone_elses_is_refused_and_left_alone(theirs, detect, inputs, out):
    put(inputs, labelled_files([0])), put(out, {theirs: b"x"})
    with pytest.raises(UsageError, match=f"no record of.*{theirs}"):
        detect()
    assert [str(path.relative_to(out)) for path in out.rglob("*.*")] == [theirs]
    assert not (out / "_lookonce").exists()


def test_a_night_that_failed_early_does_not_make_its_output_foreign(detect, inputs, out):
    put(inputs, labelled_files([0]))
    assert nightly([inputs], out, model=out / "no-model").status == "failed"
    assert detect().tally.images == 1


def test_an_input_inside_an_uploaded_job_is_refused(detect, tmp_path, monkeypatch):
    upload = tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_0a1b"
    monkeypatch.chdir(put(upload, {"photos/a.png": scene(0).png()}))
    with pytest.raises(UsageError, match="INPUT photos"):
        detect("photos")


def test_large_pictures_bring_advice_on_tiles(detect, inputs):
    assert not detect(put(inputs, {"small.png": scene(0).png()})).notes
    large = scene(1).picture.resize((400, 240))
    large.save(inputs / "large.png")
    assert "Try --tile 640" in detect().notes[0]
