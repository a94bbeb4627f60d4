"""One epoch of YOLO11n on the aquarium photos, to set beside the time of a whole `train`."""

import os
import re
import tarfile
from pathlib import Path

from benchmarks.harness import show, timed
from tests.support.exports import peer_environment

#: Run apart, since Ultralytics is AGPL. Random weights take as long as published ones.
EPOCH = """
import sys, time, torch, ultralytics
import pipeline.detectors.quiet_openvino

def begin(_trainer):
    torch.set_num_threads(int(sys.argv[2]))  # it would leave one core idle
    begin.at = time.perf_counter()

def end(_trainer):
    print("seconds", time.perf_counter() - begin.at)
    sys.exit()

model = ultralytics.YOLO("yolo11n.yaml")
model.add_callback("on_train_epoch_start", begin)
model.add_callback("on_train_epoch_end", end)
model.train(data=sys.argv[1] + "/data.yaml", project=sys.argv[1], device="cpu", plots=False)
"""


def run(photos: Path, scratch: Path) -> None:
    with tarfile.open(photos.parents[1] / "aquarium/full.tar") as archive:
        archive.extractall(scratch / "aquarium", filter="data")
    cores = len(os.sched_getaffinity(0))
    printed = timed("-c", EPOCH, scratch / "aquarium", cores, env=peer_environment(scratch)).printed
    seconds = float(re.findall(r"seconds (\S+)", printed)[-1])
    show("YOLO11n, 640 px fp32, one epoch without validation", f"{seconds:.0f} s")
