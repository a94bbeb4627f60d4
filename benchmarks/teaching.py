"""From a name to a student, and that student's rate beside `transformers.pipeline`'s."""

from pathlib import Path

import pandas as pd

from benchmarks.harness import detect, lookonce, photos_in, show
from benchmarks.hub import peer_rate, show_peer
from pipeline.detectors.catalogue import open_model

NAME = "kangaroo"


def run(photos: Path, scratch: Path) -> None:
    teacher, student = open_model(find=NAME), scratch / "student"
    teacher.pin()
    taught = lookonce("train", photos.parents[1] / NAME / "unlabelled.tar", student, "--find", NAME)
    show(f"lookonce train --find {NAME}, on 123 photos", f"{taught.seconds:.0f} s")

    ours = detect(photos, scratch / "out", "--model", student, "--device", "cpu")
    precision = pd.read_parquet(scratch / "out/runs").precision.iloc[-1]
    name = f"lookonce detect, the student, {open_model(student).input_size} px {precision}"
    show(name, f"{ours.rate:6.2f}/s after {ours.startup:.1f} s")
    for dtype in ("float32", "bfloat16"):
        task, folder = "zero-shot-object-detection", teacher.snapshot.folder
        rate = peer_rate(task, folder, dtype, photos_in(photos, 6), candidate_labels=[NAME])
        show_peer(f"768 px {dtype}", rate, ours.rate)
