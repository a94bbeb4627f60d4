"""JPEG bytes to Parquet rows on one GPU, beside an fp32 DataLoader loop. Needs no Ray and no hub.

python -m benchmarks.gpu SHARD.tar [--images N] [--actors N]

Weights are seeded, since speed does not depend on what they have learnt.
"""

import argparse
import io
import multiprocessing
import os
import time
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.ops import batched_nms

from benchmarks.harness import photos_in, show
from pipeline.core.records import Sample
from pipeline.core.threads import threaded_map
from pipeline.detectors.batched import BATCH_SIZE, BatchedDetector
from pipeline.detectors.cuda import CudaDetector
from pipeline.detectors.graph import detector
from pipeline.detectors.processing import processing_of
from pipeline.results.rows import RowSettings, unit_tables
from pipeline.training.initial import new_network
from pipeline.training.settings import TrainSettings
from pipeline.yolov1.darknet_cfg import VOC_CLASSES
from pipeline.yolov1.grid import decode
from pipeline.yolov1.networks import Network

BOXES_PER_IMAGE = 20  # before NMS, about what a trained model gives at the default threshold
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
UNIT = 512 if DEVICE == "cuda" else 2


def seeded(architecture: str, sample: Sample) -> tuple[Network, float]:
    """The network, and the threshold at which it gives a realistic number of boxes."""
    torch.manual_seed(0)
    settings = TrainSettings(architecture=architecture, pretrained=False)
    with torch.device(DEVICE), torch.no_grad():
        network = new_network(settings, "tuned", VOC_CLASSES)[0].to(DEVICE)
        _, scores = decode(network(as_tensor(sample.data)[None].to(DEVICE)), network.spec)
    return network, scores.flatten().topk(BOXES_PER_IMAGE).values[-1].item()


def as_tensor(data: bytes) -> torch.Tensor:
    picture = (
        Image.open(io.BytesIO(data)).convert("RGB").resize((448, 448), Image.Resampling.BILINEAR)
    )
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 255


def stack(files: list[bytes]) -> torch.Tensor:
    return torch.stack([as_tensor(data) for data in files])


def one_actor(architecture: str, samples: list[Sample], images: int, everyone_ready) -> float:
    """What a labelling actor does, less storage. Returns its seconds."""
    torch.set_num_threads(1)  # as Ray does
    network, floor = seeded(architecture, samples[0])
    kind, precision = (CudaDetector, "fp16") if DEVICE == "cuda" else (BatchedDetector, "fp32")
    graph = detector(network).for_batches(kind.device, precision)
    engine = kind(processing_of(network.spec), graph, threads=4, batch_size=min(UNIT, BATCH_SIZE))
    settings = RowSettings(
        model="seeded", classes=VOC_CLASSES, min_score=floor, thresholds=None, run=""
    )
    unit = [Sample(str(n), "", "", samples[n % len(samples)].data) for n in range(UNIT)]

    def label(_number: int) -> None:
        results = list(engine.predict([sample.picture for sample in unit], floor))
        for table in unit_tables(unit, results, settings, datetime.now(UTC))[0].values():
            pq.write_table(table, io.BytesIO(), compression="zstd")

    label(0)
    everyone_ready.wait()
    started = time.perf_counter()
    list(threaded_map(label, range(images // UNIT), 4))
    return time.perf_counter() - started


def our_rate(architecture: str, samples: list[Sample], images: int, actors: int) -> float:
    each, spawn = max(1, images // actors // UNIT) * UNIT, multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, spawn.Pool(actors) as pool:
        seconds = pool.starmap(
            one_actor, [(architecture, samples, each, manager.Barrier(actors))] * actors, 1
        )
    return actors * each / max(seconds)


@torch.no_grad()
def data_loader_rate(architecture: str, samples: list[Sample], images: int) -> float:
    network, floor = seeded(architecture, samples[0])
    size = min(64, UNIT)
    files = [samples[n % len(samples)].data for n in range(images + size)]
    loader = DataLoader(
        files, size, num_workers=os.cpu_count() or 1, collate_fn=stack, pin_memory=DEVICE == "cuda"
    )
    finished = []
    for batch in loader:
        for boxes, scores in zip(*decode(network(batch.to(DEVICE)), network.spec), strict=True):
            rows, labels = torch.where(scores >= floor)
            boxes[rows][batched_nms(boxes[rows], scores[rows, labels], labels, 0.5)].cpu()
        finished.append(time.perf_counter())
    return images / (finished[-1] - finished[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("shard", type=Path)
    parser.add_argument("--images", type=int, default=40 * UNIT)
    parser.add_argument("--actors", type=int, default=2)
    asked = parser.parse_args()
    print(
        torch.cuda.get_device_name()
        if DEVICE == "cuda"
        else "No GPU: this only checks that the script runs."
    )
    photos = photos_in(asked.shard)
    for name, architecture in (("voc", "detr"), ("yolov1", "yolov1")):
        ours = our_rate(architecture, photos, asked.images, asked.actors)
        show(name, f"{ours:,.1f}/s")
        theirs = data_loader_rate(architecture, photos, max(UNIT, asked.images // 4))
        show("  DataLoader loop", f"{theirs:,.1f}/s, ours is {ours / theirs:.2f} times that")
