"""Hub models and --find beside `transformers.pipeline`, at one input size, on the same cores."""

import os
import time
from io import BytesIO
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.harness import detect, photos_in, show
from pipeline.core.records import Sample
from pipeline.detectors import Model, Precision
from pipeline.detectors.catalogue import open_model
from tests.support.scenes import tar_bytes

DETR = "hf:facebook/detr-resnet-50"
NAMES = ["person", "car", "dog", "bicycle", "chair"]


def peer_rate(task: str, folder: Path, dtype: str, samples: list[Sample], **asked: Any) -> float:
    """From bytes to boxes, on every core, after one image to warm up."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    label = transformers.pipeline(task, str(folder), device="cpu", dtype=dtype)
    label(Image.open(BytesIO(samples[0].data)), **asked)
    started = time.perf_counter()
    for sample in samples:
        label(Image.open(BytesIO(sample.data)), **asked)
    return len(samples) / (time.perf_counter() - started)


def our_rate(name: str, samples: list[Sample], scratch: Path, *options: str) -> float:
    place = scratch / name
    place.mkdir()
    (place / "photos.tar").write_bytes(tar_bytes({sample.key: sample.data for sample in samples}))
    ours = detect(place / "photos.tar", place / "out", "--device", "cpu", *options)
    figures = f"{ours.rate:6.2f}/s after {ours.startup:.1f} s, actor {ours.timed.actor_mb:,.0f} MB"
    show(f"lookonce detect, {name}", figures)
    return ours.rate


def show_peer(name: str, rate: float, ours: float) -> None:
    show(f"  transformers.pipeline, {name}", f"{rate:6.2f}/s, ours is {ours / rate:.1f} times that")


def run(photos: Path, scratch: Path) -> None:
    samples = photos_in(photos, 64)
    owl, detr = open_model(find=NAMES), open_model(DETR)
    compiled: list[tuple[Model, Precision]] = [(owl, "int8"), (detr, "fp32"), (detr, "bf16")]
    for model, precision in compiled:
        model.pin()
        model.open("cpu", precision, 1)  # compiled once a machine, and so no part of a rate

    for names, count in ((NAMES[:1], 6), (NAMES, 2)):
        name = f"--find {len(names)}, 768 px int8"
        ours = our_rate(name, samples, scratch, "--find", ",".join(names))
        for dtype in ("float32", "bfloat16"):
            task, folder = "zero-shot-object-detection", owl.snapshot.folder
            rate = peer_rate(task, folder, dtype, samples[:count], candidate_labels=names)
            show_peer(f"768 px {dtype}", rate, ours)

    for precision, dtype in (("fp32", "float32"), ("bf16", "bfloat16")):
        options = "--model", DETR, "--precision", precision
        ours = our_rate(f"DETR, 800 px {precision}", samples[:16], scratch, *options)
        rate = peer_rate("object-detection", detr.snapshot.folder, dtype, samples[:16:3])
        show_peer(f"800 px {dtype}", rate, ours)
