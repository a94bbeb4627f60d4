"""Giving a finished network its int8 calibration, and measuring what that costs."""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from pipeline.core.pictures import network_input
from pipeline.core.records import Sample
from pipeline.detectors.cpu import CpuDetector, Runner
from pipeline.detectors.graph import Graph, TorchRunner, detector
from pipeline.detectors.quantise import Ranges, calibration_of, observe, quantise
from pipeline.metrics.ap import mean_ap
from pipeline.training import peers
from pipeline.training.validation import answers_from_detector, ranking_of
from pipeline.yolov1.networks import Network
from pipeline.yolov1.spec import ModelCard


def calibrate(graph: Graph, samples: Iterable[Sample]) -> Ranges:
    """From this worker's images and those of its peers."""
    spec = graph.spec
    images = (network_input(sample.picture, spec.input_size, spec.resize)[0] for sample in samples)
    return calibration_of(peers.all_gather(observe(graph, images)))


def int8_runner(graph: Graph, calibration: Ranges, threads: int) -> Runner:
    from pipeline.detectors.int8 import Int8Runner

    return Int8Runner(quantise(graph, calibration), threads)


def with_accuracy(
    card: ModelCard, network: Network, validation: Callable[[], Iterable[Sample]], threads: int
) -> ModelCard:
    """The card with the mAP that `detect` gives on `validation` in fp32, and in int8."""
    spec, accuracy, images = network.spec, {}, 0
    on_cpu = detector(copy.deepcopy(network).cpu())
    runners: dict[str, Callable[[], Runner]] = {
        "int8": lambda: int8_runner(on_cpu, card.calibration, threads),
        "fp32": lambda: TorchRunner(detector(network), "fp32", next(network.parameters()).device),
    }
    for precision, runner in runners.items():
        engine = CpuDetector(spec, runner(), threads)
        ranking = ranking_of(answers_from_detector(validation(), engine, spec), spec.classes)
        accuracy[precision], images = mean_ap(ranking), ranking.images
    known = {name: value for name, value in accuracy.items() if not math.isnan(value)}
    return replace(card, accuracy=known, validation_images=images)
