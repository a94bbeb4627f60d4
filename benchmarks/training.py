"""Streaming training through Ray Train, against the same steps fed from memory."""

import os
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import pipeline
from benchmarks.harness import photos_in, show
from pipeline.core.helper import Helper
from pipeline.core.progress import Progress
from pipeline.detectors.graph import as_network_input
from pipeline.distributed.training import KEEP_FREED_MEMORY
from pipeline.training.initial import new_network
from pipeline.training.loop import Batch
from pipeline.training.recipes import RECIPES
from pipeline.training.settings import TrainSettings
from pipeline.yolov1.darknet_cfg import VOC_CLASSES
from pipeline.yolov1.losses import tuned_loss

BATCH = 16
OPTIONS = {"architecture": "resnet18", "input_size": 224, "pretrained": False}


class Stopwatch(Progress):
    def __init__(self) -> None:
        self.steps: list[tuple[float, int]] = []

    def start(self, stage: str, total: float) -> None:
        self.steps.clear()

    def advance(self, work: float, images: int) -> None:
        self.steps.append((time.perf_counter(), images))

    @property
    def rate(self) -> float:
        times, images = zip(*self.steps, strict=True)
        return sum(images[1:]) / (times[-1] - times[0])


def plain_loop(photos: Path) -> float:
    network, _ = new_network(TrainSettings(**OPTIONS), "tuned", VOC_CLASSES)
    network.train().to(memory_format=torch.channels_last)
    augmenter = RECIPES["tuned"].augmenter(network.spec)
    pixels, targets = Batch.of(
        augmenter.columns(photos_in(photos, BATCH), np.random.default_rng(0))
    )
    optimiser, watch = torch.optim.AdamW(network.parameters(), fused=True), Stopwatch()
    for _ in range(16):
        optimiser.zero_grad()
        sum(
            tuned_loss(network(as_network_input(pixels)), targets, network.spec).values()
        ).backward()
        optimiser.step()
        watch.advance(1, len(pixels))
    return watch.rate


def plain_rate(photos: Path) -> float:
    """In a process of its own, which gets the allocator settings that our workers have."""
    with mock.patch.dict(os.environ, KEEP_FREED_MEMORY), Helper() as helper:
        return helper.call("benchmarks.training:plain_loop", photos)


def run(photos: Path, scratch: Path) -> None:
    plain, watch, started = plain_rate(photos), Stopwatch(), time.perf_counter()
    pipeline.train(photos, scratch / "model", epochs=1, batch_size=BATCH, progress=watch, **OPTIONS)
    show("a plain torch loop, ResNet-18 at 224 pixels", f"{plain:.1f}/s")
    show("lookonce train, streaming", f"{watch.rate:.1f}/s, {watch.rate / plain:.0%} of that")
    show("  the whole job, for one epoch", f"{time.perf_counter() - started:.0f} s")
