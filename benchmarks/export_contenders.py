"""An Ultralytics export without lookonce, timed in a process of its own. Prints its steady rate.

python -m benchmarks.export_contenders NAME EXPORT PHOTO_FOLDER
"""

import multiprocessing
import os
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.contenders import CORES, steady_rate
from pipeline.core.pictures import EncodedPicture
from pipeline.detectors.exported import open_export
from pipeline.detectors.exported.letterbox import Letterboxed
from pipeline.detectors.quiet_openvino import openvino

MIN_SCORE = 0.25  # `predict`'s default
_WARM_UP = 10


def finish_times(export: Path, photos: Path, core: int | None = None) -> pd.DataFrame:
    """Streaming from a folder, so that it reads ahead. It writes and prints nothing."""
    if core is not None:
        os.sched_setaffinity(0, {core})
    from ultralytics import YOLO

    size = open_export(export).input_size
    results = YOLO(export, task="detect").predict(photos, imgsz=size, stream=True, verbose=False)
    return pd.DataFrame({"at": [time.time() for _ in results][_WARM_UP:], "worker": core or 0})


def predict(export: Path, photos: Path) -> float:
    return steady_rate(finish_times(export, photos))


def predict_per_core(export: Path, photos: Path) -> float:
    """A process pinned to each core, counted only while all of them run."""
    jobs = [(export, photos, core) for core in os.sched_getaffinity(0)]
    with multiprocessing.get_context("spawn").Pool(len(jobs)) as pool:
        finished = pd.concat(pool.starmap(finish_times, jobs, chunksize=1))
    return steady_rate(finished[finished["at"] <= finished.groupby("worker")["at"].max().min()])


def bare_engine(export: Path, photos: Path) -> float:
    """OpenVINO on the file as it is, with a stream for each core, on inputs that are ready."""
    model, files = open_export(export), sorted(photos.iterdir())
    letterbox = Letterboxed(model.spec, model.called, rectangular=True)
    prepared = (letterbox.prepare(EncodedPicture(file.read_bytes()))[0] for file in files[:50])
    inputs = [np.ascontiguousarray(p.transpose(2, 0, 1)[None] / np.float32(255)) for p in prepared]
    settings = {
        "NUM_STREAMS": CORES,
        "INFERENCE_NUM_THREADS": CORES,
        "INFERENCE_PRECISION_HINT": "bf16" if precision_of(export) == "bf16" else "f32",
    }
    graph = export if export.is_file() else next(export.glob("*.xml"))
    queue = openvino.AsyncInferQueue(
        openvino.Core().compile_model(graph, "CPU", settings), 2 * CORES
    )
    for count in (len(inputs), len(files)):  # the first round meets every shape
        started = time.perf_counter()
        for n in range(count):
            queue.start_async([inputs[n % len(inputs)]], share_inputs=True)
        queue.wait_all()
    return count / (time.perf_counter() - started)


def precision_of(export: Path) -> str:
    return open_export(export).choose_precision("cpu", "auto")


if __name__ == "__main__":
    contenders = {"bare": bare_engine, "predict": predict, "predict-per-core": predict_per_core}
    print(f"rate {contenders[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))}")
