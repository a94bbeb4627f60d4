"""Giving a finished network its int8 calibration, and measuring what that costs."""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from io import BytesIO
from itertools import chain

import numpy as np
from PIL import ImageOps

from pipeline.core.pictures import network_input
from pipeline.core.records import Sample
from pipeline.detectors import Detector
from pipeline.detectors.cpu import CpuDetector, Runner
from pipeline.detectors.engine import OpenVinoRunner
from pipeline.detectors.graph import Graph, TorchRunner, detector
from pipeline.detectors.processing import processing_of
from pipeline.detectors.quantise import Ranges, calibration_of, observe, quantise
from pipeline.detectors.tiling import TiledDetector
from pipeline.metrics.ap import mean_ap
from pipeline.metrics.ranking import Ranking
from pipeline.training import peers
from pipeline.training.validation import Answer, answers_from_detector, ranking_of
from pipeline.yolov1.networks import Network
from pipeline.yolov1.spec import ModelCard

_ENOUGH_OBJECTS, _MOST_COPIES = 2000, 8


def calibrate(graph: Graph, samples: Iterable[Sample]) -> Ranges:
    """From this worker's images and those of its peers."""
    spec = graph.spec
    images = (network_input(sample.picture, spec.input_size, spec.resize)[0] for sample in samples)
    return calibration_of(peers.all_gather(observe(graph, images)))


def int8_runner(graph: Graph, calibration: Ranges, threads: int) -> Runner:
    return OpenVinoRunner(quantise(graph, calibration), threads)


def with_accuracy(
    card: ModelCard,
    network: Network,
    validation: Callable[[], Iterable[Sample]],
    threads: int,
    more: Callable[[], Iterable[Sample]] = tuple,
) -> ModelCard:
    """The card with the mAP that `detect` gives on `validation` in fp32, and in int8.

    The `more` images count only towards the loss in int8, which a few images cannot measure. If
    that seems too great, and so few objects could be the cause, shifted copies of them count too.
    """
    spec, device = network.spec, next(network.parameters()).device
    runners: dict[str, Runner] = {
        "int8": int8_runner(detector(copy.deepcopy(network).cpu()), card.calibration, threads),
        "fp32": TorchRunner(detector(network), "fp32", device),
    }
    answers: dict[str, list[Answer]] = {precision: [] for precision in runners}

    def rankings_with(samples: Callable[[], Iterable[Sample]]) -> dict[str, Ranking]:
        for precision, runner in runners.items():
            engine: Detector = CpuDetector(processing_of(spec), runner, threads)
            if card.tile:
                engine = TiledDetector(engine, card.tile, views_at_once=16 * threads)
            answers[precision] += answers_from_detector(samples(), engine, spec)
        return {precision: ranking_of(own, spec.classes) for precision, own in answers.items()}

    held_out, overall = rankings_with(validation), rankings_with(more)
    accuracy = {precision: mean_ap(ranking) for precision, ranking in held_out.items()}
    known = {name: value for name, value in accuracy.items() if not math.isnan(value)}
    card = replace(card, accuracy=known, validation_images=held_out["fp32"].images)
    if overall["fp32"].images > card.validation_images:
        card = replace(card, int8_loss=_int8_loss(overall))
    objects = sum(len(own.truth_images) for own in overall["fp32"].classes.values())
    if not card.int8_is_safe and 0 < objects < _ENOUGH_OBJECTS:
        seeds = range(min(math.ceil(_ENOUGH_OBJECTS / objects) - 1, _MOST_COPIES))
        overall = rankings_with(
            lambda: (shifted(s, seed) for s in chain(validation(), more()) for seed in seeds)
        )
        card = replace(card, int8_loss=_int8_loss(overall))
    return card


def shifted(sample: Sample, seed: int) -> Sample:
    """The picture within uneven margins. The same objects then fall on other cells."""
    assert sample.truth is not None
    image, geometry = sample.picture.decode()
    random = np.random.default_rng([int(sample.hash, 16), seed])
    margins = (random.uniform(0, 0.1, 4) * np.tile(image.size, 2)).astype(int)
    ImageOps.expand(image, tuple(margins.tolist()), "grey").save(
        file := BytesIO(), "JPEG", quality=95
    )
    truth, _ = sample.truth.fitted(geometry)
    truth = replace(truth.with_boxes(truth.boxes + np.tile(margins[:2], 2)), size=None)
    return replace(sample, data=file.getvalue(), truth=truth)


def _int8_loss(rankings: dict[str, Ranking]) -> float | None:
    """VOC07's eleven points move in steps of up to 9 AP, so the area under the curve is used."""
    loss = mean_ap(rankings["fp32"], "voc12") - mean_ap(rankings["int8"], "voc12")
    return None if math.isnan(loss) else loss
