"""The bundled models beside what a user would pick instead, on the same photos and cores."""

import os
import re
from pathlib import Path

from benchmarks.harness import Labelled, detect, photos_in, show, timed
from pipeline.yolov1.trunk import fetch_trunk
from tests.support.scenes import tar_bytes

PEERS_FOLDER = Path(".venv/peers").resolve()


def peer_rate(name: str, model: object, photos: Path, count: int, scratch: Path) -> float:
    shard = scratch / "peer.tar"
    shard.write_bytes(tar_bytes({sample.key: sample.data for sample in photos_in(photos, count)}))
    own_packages = PEERS_FOLDER / ("ultralytics" if name.startswith("yolo") else name)
    environment = os.environ | {
        "PYTHONPATH": f"{Path.cwd()}{os.pathsep}{own_packages}",
        "LOOKONCE_CACHE": str(fetch_trunk().parents[1]),
        "DO_NOT_TRACK": "1",
        "YOLO_OFFLINE": "1",
        "YOLO_CONFIG_DIR": str(scratch),
    }
    printed = timed("-m", "benchmarks.contenders", name, model, shard, env=environment).printed
    return float(re.findall(r"^rate (\S+)", printed, re.MULTILINE)[-1])


def compare(
    model: object, ours: Labelled, peers: dict[str, int], photos: Path, scratch: Path
) -> None:
    """`peers` gives each a number of photos that takes it some seconds."""
    figures = f"{ours.rate:6.2f}/s after {ours.startup:.1f} s, actor {ours.timed.actor_mb:,.0f} MB"
    show(f"lookonce detect, {Path(str(model)).stem}", figures)
    for name, count in peers.items():
        rate = peer_rate(name, model, photos, count, scratch)
        show(f"  {name}", f"{rate:6.2f}/s, ours is {ours.rate / rate:.2f} times that")


def run(photos: Path, scratch: Path) -> None:
    contests = {
        "voc": {"bare": 300, "ray-defaults": 48, "ray-all-cores": 48, "daft": 48, "ray-bf16": 64},
        "voc-fast": {"bare": 500, "yolo11n-defaults": 128, "yolo11n-all-cores": 128},
    }
    for model, peers in contests.items():
        compare(model, detect(photos, scratch / model, "--model", model), peers, photos, scratch)
