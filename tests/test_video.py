"""Videos: which frames are taken, what they look like, and what reruns make of them."""

import gc
import io
import os
from fractions import Fraction
from itertools import count

import av
import numpy as np
import pytest
from PIL import Image

import pipeline
from pipeline.core.errors import StorageError, UsageError
from pipeline.core.provenance import original_hash
from pipeline.inputs.finding import find_input
from pipeline.inputs.slices import read_input
from pipeline.inputs.video.decoding import Decoder
from pipeline.inputs.video.frames import picture_runs
from pipeline.labelling.screening import screened
from pipeline.report.page import write_report
from pipeline.workflows.detect import UnfinishedError
from tests.support.results import assert_same_results, lasting, table
from tests.support.scenes import HEIGHT, WIDTH, put, scene, voc_xml
from tests.support.videos import number_in, sound_only, video

B_FRAMES = "bframes=3:b-adapt=0:scenecut=0"
KINDS = {
    "h264.mp4": {"options": {"x264-params": B_FRAMES}},
    "open-gop.mp4": {"options": {"x264-params": f"{B_FRAMES}:open-gop=1"}},
    "fragments.mp4": {"muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "hevc-10-bit.MOV": {
        "format": "mov",
        "codec": "libx265",
        "pix_fmt": "yuv420p10le",
        "options": {"x265-params": "log-level=none:pools=none:scenecut=0"},
    },
    "h264.mkv": {"format": "matroska", "options": {"x264-params": B_FRAMES}},
    "no-index.mkv": {"format": "matroska", "muxing": {"live": "1"}},
    "vp9.webm": {"format": "webm", "codec": "libvpx-vp9", "options": {"deadline": "realtime"}},
    "h264.avi": {"format": "avi", "options": {"x264-params": B_FRAMES}},
    "open-gop.avi": {"format": "avi", "options": {"x264-params": f"{B_FRAMES}:open-gop=1"}},
    "xvid.avi": {"format": "avi", "codec": "mpeg4", "options": {"bf": "2"}},
    "mjpeg.avi": {"format": "avi", "codec": "mjpeg", "pix_fmt": "yuvj420p"},
}


@pytest.fixture(autouse=True)
def _short_slices(monkeypatch):
    monkeypatch.setattr("pipeline.inputs.video.reader.SLICE_FRAMES", 5)


def taken(folder, data, fps, name="a.mp4"):
    put(folder, {name: data})
    return list(read_input(find_input(f"{folder}/{name}", fps=fps)))


def shown(samples):
    return [number_in(sample.picture.decode()[0]) for sample in samples]


@pytest.mark.parametrize("name", KINDS)
def test_each_slice_seeks_to_its_own_frames(inputs, name):
    data = video(60, rate=30, **KINDS[name])
    for fps, step in ((1000, 1), (30, 1), (10, 3), (1, 30)):
        samples = taken(inputs, data, fps, name)
        assert shown(samples) == [s.frame.number for s in samples] == list(range(0, 60, step))
        seconds = [sample.frame.seconds for sample in samples]
        assert seconds == pytest.approx(np.arange(0, 60, step) / 30, abs=1e-3)


def test_frames_of_a_real_video_are_those_of_one_pass(data):
    from pipeline.inputs.slices import read_undecoded
    from pipeline.inputs.video.frames import picture_runs

    path = data / "video/car-detection.mp4"
    with av.open(path) as container:
        every = [hash(frame.to_ndarray().tobytes()) for frame in container.decode(video=0)]
    found = {}
    for piece in read_undecoded(find_input(path, fps=2).sources, None, (), False):
        pictures = (picture for run in picture_runs(piece.samples) for picture in run)
        for sample, picture in zip(piece.samples, pictures, strict=True):
            found[sample.frame.number] = hash(picture.frame.to_ndarray().tobytes())
    assert len(found) == 61 and found == {number: every[number] for number in found}


@pytest.mark.parametrize("format", ["mp4", "matroska"])
@pytest.mark.parametrize("start", [0, 7300])
def test_sampling_follows_time_from_the_first_frame(inputs, format, start):
    times = [0, 100, 200, 900, 1100, 1200, 4500, 4600, 5000, 5050]
    samples = taken(inputs, video(format=format, times=[start + t for t in times]), 1)
    assert [s.fault for s in samples] == [None] * 4 and shown(samples) == [0, 4, 6, 8]
    assert [sample.frame.seconds for sample in samples] == [0, 1.1, 4.5, 5]


def test_frames_that_a_trim_hides_are_not_taken(inputs):
    samples = taken(inputs, video(times=range(-500, 1500, 100)), 2)
    assert shown(samples) == [5, 10, 15] and [s.frame.number for s in samples] == [0, 5, 10]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_a_phones_rotation_is_applied(detect, inputs, out, quarters, mirrored):
    data = video(
        stored=lambda pixels: np.rot90(pixels[:, :: -1 if mirrored else 1], -quarters),
        prepare=lambda stream: stream.set_display_rotation(90 * quarters, hflip=mirrored),
    )
    assert shown(taken(inputs, data, 1)) == [0, 10, 20, 30]
    detect()
    blue = table(out, "detections").query("label == 'blue'")
    assert (
        blue[["x_min", "y_min", "x_max", "y_max"]].round().values.tolist() == [[0, 72, 40, 96]] * 4
    )


def test_non_square_pixels_are_stretched(inputs):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    samples = taken(inputs, video(stored=lambda pixels: pixels[:, ::2], prepare=widen), 1)
    assert shown(samples) == [0, 10, 20, 30] and samples[0].picture.decode()[0].size == (160, 96)


def test_frames_get_rows_and_changing_fps_keeps_those_that_stay(detect, place, tmp_path):
    source, out = put(f"{place}/in", {"a.mp4": video()}), tmp_path / "out"
    assert detect(source).tally.images == 4
    frames = lasting(out, "frames")
    assert frames.values.tolist() == [
        [f"{source}/a.mp4#{n:06}", f"{source}/a.mp4", n, n / 10] for n in (0, 10, 20, 30)
    ]
    assert set(map(tuple, table(out, "images")[["width", "height"]].values)) == {(WIDTH, HEIGHT)}
    assert detect(source, fps=1).tally.units == 0
    for fps, labelled, kept in ((5, 16, 4), (2, 4, 4), (0.5, 0, 2)):
        run, fresh = detect(source, fps=fps), tmp_path / f"fresh-{fps}"
        assert (run.tally.images, run.skipped_images) == (labelled, kept)
        assert any("another --fps" in note for note in run.notes)
        detect(source, fresh, fps=fps)
        for name in ("frames", "images", "detections"):
            assert lasting(out, name).equals(lasting(fresh, name))
    unasked = detect(source)
    assert (unasked.tally.units, unasked.skipped_images) == (0, 2)
    assert pipeline.forget(out, f"{source}/a.mp4").images == 2
    assert not list(out.glob("frames/*/*"))


def test_a_touched_or_longer_video_is_not_labelled_again(detect, inputs):
    plain = {"format": "matroska", "options": {"x264-params": "qp=20:bframes=0:scenecut=0"}}
    put(inputs, {"a.mkv": video(36, **plain)})
    detect()
    os.utime(inputs / "a.mkv", (1, 1))
    assert detect().tally.images == 0
    put(inputs, {"a.mkv": video(60, **plain)})
    assert detect().tally.images == 2
    put(inputs, {"a.mkv": video(60, stored=np.fliplr, **plain)})
    assert detect().tally.images == 6


def test_unreadable_videos_are_error_rows(detect, inputs, out, monkeypatch):
    playlist = f"ffconcat version 1.0\nfile '{inputs}/good.mp4'\n".encode()
    files = {"sound.mp4": sound_only(), "cut.mp4": video()[:2000], "empty.mov": b""}
    put(inputs, files | {"list.avi": playlist, "good.mp4": video()})
    detect(max_error_share=1)
    errors = table(out, "images").dropna(subset="error").set_index("key")["error"]
    assert errors["sound.mp4"] == "the file has no picture stream" and len(errors) == 4
    assert "cut short" in errors["cut.mp4"] and errors["list.avi"].startswith("not an MP4")
    assert len(table(out, "frames")) == 4 and detect().tally.units == 0

    monkeypatch.setattr("pipeline.inputs.video.container.MAX_FRAME_PIXELS", 1000)
    [sample] = read_input(find_input(inputs / "good.mp4"))
    assert "pixels" in sample.fault


@pytest.mark.parametrize("format", ["mp4", "matroska", "avi"])
def test_a_cut_video_gives_its_frames_and_an_error_row(inputs, format):
    data = video(200, format, muxing={"movflags": "faststart"} if format == "mp4" else None)
    *frames, last = taken(inputs, data[: len(data) * 2 // 3], 1)
    assert 3 < len(frames) < 20 and shown(frames[:-1]) == list(range(0, 200, 10))[: len(frames) - 1]
    assert last.image == f"{inputs}/a.mp4" and "cut short" in last.fault


def test_damage_spoils_frames_only_until_the_next_keyframe(detect, inputs, out):
    data = bytearray(video(48, options={"x264-params": "bframes=0:scenecut=0"}))
    with av.open(io.BytesIO(data)) as container:
        packet = list(container.demux())[17]
    data[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    put(inputs, {"a.mp4": bytes(data)})
    detect(fps=10, max_error_share=1)
    assert sorted(table(out, "frames")["frame"]) == [*range(17), *range(24, 48)]
    assert table(out, "images")["error"].str.contains("damaged at").sum() == 7


def test_a_storage_fault_is_never_taken_for_the_videos(
    detect, bucket, tmp_path, monkeypatch, capfd
):
    from pipeline.storage.s3 import S3Store

    monkeypatch.setattr("pipeline.storage.ranged.BLOCK_BYTES", 8192)
    source, fetch = put(f"{bucket}/in", {"a.mkv": video(1500, "matroska")}), S3Store.fetch
    for failing in count():
        requests = count()

        def flaky(*arguments, failing=failing, requests=requests):
            if next(requests) >= failing:
                raise StorageError("the store is down")
            fetch(*arguments)

        monkeypatch.setattr(S3Store, "fetch", flaky)
        try:
            run = detect(source, tmp_path / str(failing), fps=0.02)
            break
        except UnfinishedError as error:
            assert error.run.problems[0] == "the store is down" and not error.run.tally.images
    assert failing > 4 and (run.tally.images, run.tally.errors) == (3, 0)
    assert next(requests) == failing and not capfd.readouterr().err


def test_export_report_and_pack_fetch_frames_again(detect, inputs, out, tmp_path):
    put(inputs, {"a.mp4": video(), "b.avi": video(20, "avi")})
    detect()
    hashes = sorted(table(out, "images")["content_hash"])
    pipeline.export(out, tmp_path / "export", format="voc")
    files = sorted((tmp_path / "export").rglob("*.jpg"))
    assert sorted(number_in(Image.open(file)) for file in files) == [0, 0, 10, 10, 20, 30]
    assert sorted(original_hash(file.read_bytes()) for file in files) == hashes
    write_report(str(out))
    assert (out / "report.html").read_text().count("data:image/jpeg") == 6
    pipeline.pack(inputs, tmp_path / "packed")
    assert shown(read_input(find_input(tmp_path / "packed"))) == [0, 10, 20, 30, 0, 10]

    put(inputs, {"a.mp4": video(stored=np.fliplr), "b.avi": b"no video"})
    assert pipeline.export(out, tmp_path / "changed", format="voc").images == 0


def test_frames_are_scored_against_named_labels(detect, inputs, out, tmp_path):
    put(inputs, {"a.mp4": video()})
    labels = put(tmp_path / "labels", {"a.mp4/000010.xml": voc_xml([("blue", [0, 72, 40, 96])])})
    detect(labels=labels)
    assert table(out, "images").query("has_labels")["key"].tolist() == ["a.mp4/000010"]


def test_actors_share_a_long_video(ray_cluster, model, inputs, out, tmp_path, monkeypatch):
    from tests.support.workers import label_in_process

    monkeypatch.setattr("pipeline.labelling.planning._VIDEO_UNIT_BYTES", 1)
    monkeypatch.setattr("pipeline.inputs.video.reader.SLICE_FRAMES", 1000)
    put(inputs, {"a.mp4": video(600)})
    assert pipeline.detect(inputs, out, model=model, fps=10).tally.units == 3
    label_in_process(monkeypatch)
    assert pipeline.detect(inputs, tmp_path / "one", model=model, fps=10).tally.units == 1
    assert_same_results(out, tmp_path / "one")


def test_frames_pass_screening_after_a_crash(inputs):
    samples = taken(inputs, video(), 1)
    assert list(screened(samples, 64)) == samples


@pytest.mark.parametrize("fps", [0, -1, float("nan"), float("inf")])
def test_a_senseless_fps_is_refused(detect, fps):
    with pytest.raises(UsageError, match="--fps"):
        detect(fps=fps)


def test_a_night_takes_videos_and_manifests(in_process, model, inputs, out, tmp_path):
    put(inputs, {"a.mp4": video()})
    listed = put(tmp_path / "listed", {"b.png": scene(1).png(), "m.csv": b"path,lot\nb.png,007\n"})
    runs = [pipeline.nightly([inputs, listed / "m.csv"], out, model=model, fps=2) for _ in "12"]
    assert [(run.tally.images, run.problems) for run in runs] == [(9, []), (0, [])]
    assert len(table(out, "frames")) == 8 and table(out, "inputs").lot.tolist() == ["007"]
    assert "data:image/" in (out / "report.html").read_text()


def test_a_slices_decoder_is_freed_without_the_garbage_collector(inputs):
    samples = taken(inputs, video(), 2)[:3]
    gc.collect()
    gc.disable()
    try:
        assert sum(map(len, picture_runs(samples))) == 3
        assert not [own for own in gc.get_objects() if type(own) is Decoder]
    finally:
        gc.enable()


def test_a_video_that_was_once_passed_over_as_another_file_gets_the_usual_rate(
    detect, inputs, tmp_path
):
    detect(put(inputs, {"clip": video(), "b.png": scene(1).png()}))
    (tmp_path / "a.mp4").symlink_to(inputs / "clip")
    assert detect(tmp_path / "a.mp4").tally.images == 4
