"""Videos against photos, against a bare PyAV loop, and against Ultralytics' `predict`.

The clips are those of the test data's `video` folder, which is looked for beside `voc`.
"""

import shutil
import time
from pathlib import Path

import av
import numpy as np

from benchmarks.export_contenders import MIN_SCORE
from benchmarks.exported import yolo11n
from benchmarks.harness import detect, printed_rate, show
from tests.support.exports import peer_environment
from tests.support.models import save_colour_model

EVERY_FRAME = ("--fps", 1000)
_SECONDS, _RATE = 6, 30  # of the stretch that a long video repeats


def full_hd(clip: Path, scratch: Path, minutes: int) -> Path:
    """The clip at 1080p with some grain, as x264 encodes it by default at its `veryfast`."""
    stretch, whole = scratch / "stretch.mp4", scratch / f"{minutes}-minutes.mp4"
    if not stretch.exists():
        grain = np.random.default_rng(0).integers(4, size=(8, 1620, 1920), dtype=np.uint8)
        with av.open(clip) as source, av.open(stretch, "w") as out:
            stream = out.add_stream("libx264", _RATE, {"preset": "veryfast"})
            stream.width, stream.height = 1920, 1080
            for n, frame in zip(range(_SECONDS * _RATE), source.decode(video=0), strict=False):
                planes = frame.reformat(1920, 1080).to_ndarray().clip(0, 250) + grain[n % 8]
                out.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
            out.mux(stream.encode())
    with av.open(stretch) as source, av.open(whole, "w") as out:
        stream = out.add_stream_from_template(given := source.streams.video[0])
        for repeat in range(minutes * 60 // _SECONDS):
            source.seek(0)
            shift = int(repeat * _SECONDS / given.time_base)
            for packet in source.demux(given):
                if packet.size:
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    packet.stream = stream
                    out.mux(packet)
    return whole


def bare_loop(path: Path) -> float:
    """Seconds to decode it on every core, turning one frame a second into RGB."""
    started = time.perf_counter()
    with av.open(path) as container:
        container.streams.video[0].thread_type = "AUTO"
        for number, frame in enumerate(container.decode(video=0)):
            if number % _RATE == 0:
                frame.to_ndarray(format="rgb24")
    return time.perf_counter() - started


def against_photos(photos: Path, clips: Path, scratch: Path) -> None:
    usual = detect(photos, scratch / "out-photos").rate
    rate = detect(clips, scratch / "out-clips", *EVERY_FRAME).rate
    show(
        "voc, every frame of two clips", f"{rate:6.1f}/s, {rate / usual:.0%} of its rate on photos"
    )


def against_decoding(clip: Path, scratch: Path) -> None:
    model = save_colour_model(scratch / "tiny.safetensors")
    for minutes in (1, 10):
        path = full_hd(clip, scratch, minutes)
        ours, bare = detect(path, scratch / f"out-{minutes}", "--model", model), bare_loop(path)
        seconds = minutes * 60 / ours.rate
        show(
            f"A frame a second of {minutes} min of 1080p, tiny model",
            f"{seconds:5.1f} s, {bare / seconds:.2f} times as fast as PyAV "
            f"({bare / ours.timed.seconds:.2f} with startup); actor {ours.timed.actor_mb:.0f} MB",
        )


def against_ultralytics(photos: Path, clip: Path, scratch: Path) -> None:
    export, folder = yolo11n("int8_openvino_model", photos), scratch / "one-clip"
    folder.mkdir()
    shutil.copy(clip, folder)
    options = "--model", export, "--min-score", MIN_SCORE, *EVERY_FRAME
    ours = detect(folder, scratch / "out-export", *options).rate
    arguments = "-m", "benchmarks.export_contenders", "predict", export, folder
    peer = printed_rate(*arguments, env=peer_environment(scratch))
    show(
        "YOLO11n, OpenVINO int8, 640 px, every frame",
        f"{ours:6.1f}/s, {ours / peer:.2f} times Ultralytics' predict",
    )


def run(photos: Path, scratch: Path) -> None:
    clips = next((p / "video" for p in photos.resolve().parents if (p / "video").is_dir()), None)
    if clips is None:
        show("Video", f"skipped: no folder called video lies above {photos}")
        return
    against_photos(photos, clips, scratch)
    against_decoding(clips / "car-detection.mp4", scratch)
    against_ultralytics(photos, clips / "bottle-detection.mp4", scratch)
