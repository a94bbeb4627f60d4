"""YOLO11n's exports through the whole job, against their bare engine and Ultralytics' `predict`.

Its weights are seeded, and scaled so that photos give about as many boxes as trained ones would.
"""

from pathlib import Path

import pandas as pd

from benchmarks.export_contenders import MIN_SCORE
from benchmarks.harness import detect, photos_in, printed_rate, show
from pipeline.core.threads import chunks
from tests.support.exports import NANO, make_exports, peer_environment, recipe
from tests.support.scenes import put, tar_bytes

INT8 = {"format": "openvino", "quantize": 8}
EXPORTS = {
    "int8_openvino_model": INT8 | {"imgsz": 640},
    "int8_dynamic_openvino_model": INT8 | {"imgsz": 640, "dynamic": True},
    "int8_256_openvino_model": INT8 | {"imgsz": 256},
    "float_openvino_model": {"format": "openvino", "imgsz": 640},
    "float.onnx": {"format": "onnx", "imgsz": 640},
}
PEERS = {
    "bare": "the bare engine",
    "predict": "Ultralytics' predict",
    "predict-per-core": "Ultralytics' predict, a process for each core",
}


def yolo11n(name: str, photos: Path) -> Path:
    classes = [f"class {n}" for n in range(80)]
    made = recipe("yolo11", classes, NANO, weights="rescaled", **EXPORTS[name])
    return make_exports({name: made}, {s.key: s.data for s in photos_in(photos, 16)}) / name


def export_rate(peer: str, export: Path, photos: Path, count: int, scratch: Path) -> float:
    folder = put(scratch / f"loose-{count}", {s.key: s.data for s in photos_in(photos, count)})
    module = "benchmarks.export_contenders"
    return printed_rate("-m", module, peer, export, folder, env=peer_environment(scratch))


def unlabelled_shards(photos: Path, copies: int, folder: Path) -> Path:
    """A byte after its end makes each copy of a photo another file."""
    files = [(f"{n}-{s.key}", s.data + bytes(n)) for n in range(copies) for s in photos_in(photos)]
    return put(folder, {f"{n}.tar": tar_bytes(part) for n, part in enumerate(chunks(files, 100))})


def compare(name: str, copies: int, peers: list[str], photos: Path, scratch: Path) -> None:
    export, output = yolo11n(name, photos), scratch / f"out-{name}"
    shards = unlabelled_shards(photos, copies, scratch / f"in-{name}")
    ours = detect(shards, output, "--model", export, "--min-score", MIN_SCORE)
    boxes, images = (len(pd.read_parquet(output / table)) for table in ("detections", "images"))
    figures = f"{ours.rate:6.1f}/s, {boxes / images:.1f} boxes a photo"
    show(f"lookonce detect, YOLO11n as {name}, {ours.precision}, 640 px", figures)
    for peer in peers:
        rate = export_rate(peer, export, photos, 150 * copies, scratch)
        show(f"  {PEERS[peer]}", f"{rate:6.1f}/s, ours is {ours.rate / rate:.2f} times that")


def run(photos: Path, scratch: Path) -> None:
    compare("int8_openvino_model", 2, list(PEERS), photos, scratch)
    compare("int8_dynamic_openvino_model", 2, ["bare", "predict"], photos, scratch)
    compare("float_openvino_model", 1, ["bare", "predict"], photos, scratch)
    compare("float.onnx", 1, ["bare", "predict"], photos, scratch)
