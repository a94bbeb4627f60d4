"""Giving a finished network its int8 calibration, and measuring what that costs."""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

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
    return OpenVinoRunner(quantise(graph, calibration), threads)


def with_accuracy(
    card: ModelCard,
    network: Network,
    validation: Callable[[], Iterable[Sample]],
    threads: int,
    more: Callable[[], Iterable[Sample]] = tuple,
) -> ModelCard:
    """The card with the mAP that `detect` gives on `validation` in fp32, and in int8.

    The `more` images count only towards the loss in int8, which a few images cannot measure.
    """
    spec, accuracy, overall, images = network.spec, {}, {}, 0
    on_cpu = detector(copy.deepcopy(network).cpu())
    runners: dict[str, Callable[[], Runner]] = {
        "int8": lambda: int8_runner(on_cpu, card.calibration, threads),
        "fp32": lambda: TorchRunner(detector(network), "fp32", next(network.parameters()).device),
    }
    for precision, runner in runners.items():
        engine: Detector = CpuDetector(processing_of(spec), runner(), threads)
        if card.tile:
            engine = TiledDetector(engine, card.tile, views_at_once=16 * threads)
        answers = list(answers_from_detector(validation(), engine, spec))
        ranking = ranking_of(answers, spec.classes)
        accuracy[precision], images = mean_ap(ranking), ranking.images
        # VOC07's eleven points move in steps of up to 9 AP, so the area under the curve is used.
        ranking = ranking_of([*answers, *answers_from_detector(more(), engine, spec)], spec.classes)
        overall[precision] = mean_ap(ranking, "voc12") if ranking.images > images else math.nan
    known = {name: value for name, value in accuracy.items() if not math.isnan(value)}
    loss = overall["fp32"] - overall["int8"]
    int8_loss = None if math.isnan(loss) else loss
    return replace(card, accuracy=known, validation_images=images, int8_loss=int8_loss)
