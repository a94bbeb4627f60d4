"""The bundled models beside what a user would pick instead, on the same photos and cores."""

import os
from pathlib import Path

from benchmarks.exported import export_rate, yolo11n
from benchmarks.harness import Labelled, detect, photos_in, printed_rate, show
from pipeline.detectors.catalogue import open_model
from pipeline.yolov1.trunk import fetch_trunk
from tests.support.exports import PEERS
from tests.support.scenes import tar_bytes

#: Each runs the same weights at the same input size as we do.
DESCRIPTIONS = {
    "bare": "the bare engine, int8",
    "ray-our-graph": "Ray Data given our OpenVINO graph, int8",
    "ray-bf16": "Ray Data and tuned torch, bf16",
    "ray-all-cores": "Ray Data and torch, fp32",
    "ray-defaults": "Ray Data and torch on its default one thread, fp32",
    "daft": "Daft and torch, fp32",
}


def peer_rate(name: str, model: object, photos: Path, count: int, scratch: Path) -> float:
    shard = scratch / "peer.tar"
    shard.write_bytes(tar_bytes({sample.key: sample.data for sample in photos_in(photos, count)}))
    environment = os.environ | {
        "PYTHONPATH": f"{Path.cwd()}{os.pathsep}{PEERS / name}",
        "LOOKONCE_CACHE": str(fetch_trunk().parents[1]),
        "DO_NOT_TRACK": "1",
    }
    return printed_rate("-m", "benchmarks.contenders", name, model, shard, env=environment)


def compare(
    model: object, ours: Labelled, peers: dict[str, int], photos: Path, scratch: Path
) -> None:
    """`peers` gives each a number of photos that takes it some seconds."""
    size = open_model(str(model)).input_size
    memory = f"driver {ours.timed.driver_mb:,.0f} MB, actor {ours.timed.actor_mb:,.0f} MB"
    figures = f"{ours.rate:6.1f}/s after {ours.startup:.1f} s, {memory}"
    show(f"lookonce detect, {Path(str(model)).stem}, {ours.precision}, {size} px", figures)
    for name, count in peers.items():
        rate = peer_rate(name, model, photos, count, scratch)
        show_peer(f"{DESCRIPTIONS[name]}, {size} px", rate, ours)


def show_peer(name: str, rate: float, ours: Labelled) -> None:
    show(f"  {name}", f"{rate:6.1f}/s, ours is {ours.rate / rate:.2f} times that")


def run(photos: Path, scratch: Path) -> None:
    contests = {
        "voc": {"bare": 300, "ray-our-graph": 500, "ray-bf16": 64, "ray-all-cores": 40, "daft": 40},
        "voc-fast": {"bare": 500, "ray-our-graph": 500},
    }
    exports = {640: "int8_openvino_model", 256: "int8_256_openvino_model"}
    yolo_rates = {
        size: export_rate("predict", yolo11n(name, photos), photos, 500, scratch)
        for size, name in exports.items()
    }
    for model, peers in contests.items():
        ours = detect(photos, scratch / model, "--model", model)
        compare(model, ours, peers, photos, scratch)
        for size, rate in yolo_rates.items():
            show_peer(f"YOLO11n through Ultralytics' predict, int8, {size} px", rate, ours)
