"""Whether the paper's recipe can fit `yolov1-tiny` to 16 photos, from random weights."""

from copy import deepcopy
from pathlib import Path

import numpy as np

from benchmarks.harness import show
from pipeline.detectors.cpu import CpuDetector
from pipeline.detectors.graph import TorchRunner, detector
from pipeline.detectors.processing import processing_of
from pipeline.metrics.ap import mean_ap
from pipeline.training.recipes import RECIPES
from pipeline.training.validation import answers_from_detector, ranking_of
from tests.support.training import batch_of, learner_for, real_photos


def run(photos: Path, scratch: Path) -> None:
    sixteen, classes = real_photos(photos.parent / "train", 16)
    epochs, rate = 500, RECIPES["paper"].learning_rate(4, False)
    learner = learner_for(
        "paper", classes, rate, epochs, 4, architecture="yolov1-tiny", input_size=448
    )
    spec, random = learner.network.spec, np.random.default_rng(0)
    for epoch in range(epochs):
        fours = ([sixteen[n] for n in four] for four in random.permutation(16).reshape(4, 4))
        losses = learner.train_epoch(
            epoch, (batch_of(four, spec, "paper", random) for four in fours)
        )
        if epoch % 50 == 49:
            engine = CpuDetector(
                processing_of(spec), TorchRunner(detector(deepcopy(learner.network)), "fp32"), 2
            )
            score = mean_ap(ranking_of(answers_from_detector(sixteen, engine, spec), classes))
            show(f"epoch {epoch + 1}", f"loss {sum(losses.values()):.2f}, mAP {100 * score:.1f}")
