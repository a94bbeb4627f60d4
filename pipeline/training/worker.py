"""One worker's part of a training run, from the plan to the finished model file."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, repeat
from typing import Any

import numpy as np
import torch

from pipeline.core.digest import fingerprint
from pipeline.core.pictures import network_input
from pipeline.core.progress import SILENT, Progress
from pipeline.core.threads import chunks
from pipeline.detectors.cpu import Runner
from pipeline.detectors.graph import TorchRunner, as_network_input, detector, feature_extractor
from pipeline.detectors.quantise import CALIBRATION_IMAGES
from pipeline.metrics.ap import average_precision, mean_ap
from pipeline.storage.lease import check_held
from pipeline.storage.registry import MODEL_FILE
from pipeline.training import peers
from pipeline.training.accuracy import calibrate, int8_runner, with_accuracy
from pipeline.training.checkpoint import Standing, restore_checkpoint, save_checkpoint
from pipeline.training.dataset import Dataset
from pipeline.training.examples import labelled
from pipeline.training.features import FeatureCache
from pipeline.training.history import checkpoint_uri, plot_history, write_history
from pipeline.training.loop import Batch, Learner
from pipeline.training.plan import TrainPlan
from pipeline.training.recipes import RECIPES
from pipeline.training.validation import Answer, answers_from_grid, ranking_of
from pipeline.yolov1.networks import Network
from pipeline.yolov1.weights import load_network, save_network

Stream = Iterator[Batch]  # this worker's, without end
_VALIDATION_BATCH = 16


def run_worker(
    plan: TrainPlan, device: torch.device, threads: int, stream: Stream | None, progress: Progress
) -> None:
    """Every worker calls this. The first one also reports and writes."""
    leads = peers.rank() == 0
    progress = progress if leads else SILENT
    torch.set_num_threads(threads)
    network, schedule = load_network(plan.start), plan.schedule
    data = (
        _Streamed(plan, network, stream)
        if stream
        else _Cached(plan, network, device, threads, progress)
    )
    torch.set_num_threads(threads)
    learner = Learner(network, schedule, device, cached=stream is None)
    standing = restore_checkpoint(checkpoint_uri(plan.dest), learner)
    if standing.history:
        progress.say(f"Resuming after epoch {len(standing.history)}.")

    remaining = range(len(standing.history), schedule.epochs)
    progress.start("Training", len(remaining) * schedule.steps_per_epoch)
    next_save = 0.0
    for epoch in remaining:
        losses = learner.train_epoch(
            epoch, data.batches(epoch), lambda: progress.advance(1, schedule.batch_size)
        )
        with torch.no_grad():
            standing.record({"losses": losses, **_scores(data.answers(device), network)}, learner)
        score = 100 * standing.history[-1]["map"]
        progress.say(
            f"Epoch {epoch + 1}/{schedule.epochs}: loss {sum(losses.values()):.3f}, mAP {score:.1f}"
        )
        if leads and (time.monotonic() >= next_save or epoch == remaining[-1]):
            started = time.monotonic()
            check_held(plan.lease)
            save_checkpoint(checkpoint_uri(plan.dest), learner, standing)
            write_history(plan.dest, standing.history)
            # With short epochs and a large network, saving each time would be most of the work.
            next_save = time.monotonic() + 10 * (time.monotonic() - started)
    _finish(plan, network, standing, threads, progress)


def _finish(
    plan: TrainPlan, network: Network, standing: Standing, threads: int, progress: Progress
) -> None:
    progress.say(f"Keeping epoch {standing.best_epoch + 1}. Calibrating int8 and measuring it.")
    network.load_state_dict(standing.best, strict=False)
    calibration = calibrate(detector(network), _mine(_calibration_images(plan)).samples())
    card = replace(plan.start.card, calibration=calibration)
    card = with_accuracy(card, network, _mine(plan.validation).samples, threads)
    if peers.rank() == 0:
        check_held(plan.lease)
        plot_history(plan.dest, standing.history, standing.best_epoch)
        uri, start = f"{plan.dest}/{MODEL_FILE}", plan.start
        save_network(uri, network, card, start.trained_on(), head_only=start.needs_trunk)


def _scores(answers: Iterable[Answer], network: Network) -> dict[str, Any]:
    ranking = ranking_of(answers, network.classes)
    ap = average_precision(ranking, "voc07")
    truths = {name: len(own.truth_images) for name, own in ranking.classes.items()}
    return {
        "map": float(np.nan_to_num(mean_ap(ranking))),
        "ap": {name: float(value[0]) if truths[name] else None for name, value in ap.items()},
        "truths": truths,
    }


def _mine(dataset: Dataset) -> Dataset:
    return dataset.share(peers.rank(), peers.count())


def _calibration_images(plan: TrainPlan) -> Dataset:
    by_content = sorted(plan.train.records, key=lambda record: record.hash)
    return plan.train.only(sorted(by_content[:CALIBRATION_IMAGES]))


class _Streamed:
    def __init__(self, plan: TrainPlan, network: Network, stream: Stream) -> None:
        self._validation, self._network, self._stream = _mine(plan.validation), network, stream
        self._steps = plan.schedule.steps_per_epoch

    def batches(self, _epoch: int) -> Iterable[Batch]:
        return islice(self._stream, self._steps)

    def answers(self, device: torch.device) -> Iterator[Answer]:
        spec = self._network.spec
        for samples in chunks(self._validation.samples(), _VALIDATION_BATCH):
            pixels = [network_input(s.picture, spec.input_size, spec.resize)[0] for s in samples]
            grid = self._network(as_network_input(torch.from_numpy(np.stack(pixels)).to(device)))
            yield from answers_from_grid([labelled(s, spec) for s in samples], grid, spec)


class _Cached:
    """On CPUs the trunk runs in int8, as it will in `detect`."""

    def __init__(
        self,
        plan: TrainPlan,
        network: Network,
        device: torch.device,
        threads: int,
        progress: Progress,
    ) -> None:
        assert plan.caching
        self._plan, self._network, self._views = plan, network, plan.caching.views
        graph, images = feature_extractor(network), _calibration_images(plan)
        calibration = calibrate(graph, _mine(images).samples()) if device.type == "cpu" else None
        key = fingerprint(plan.caching.key, device.type, sorted(images.hashes))
        self._cache = FeatureCache(key, network.spec, RECIPES[plan.schedule.recipe])
        self._cache.make_room(plan.caching.bytes_needed, plan.caching.limit)

        trunk: Runner = (
            TorchRunner(feature_extractor(load_network(plan.start)), "fp32", device)
            if calibration is None
            else int8_runner(graph, calibration, threads)
        )
        train, validation = _mine(plan.train), _mine(plan.validation)
        progress.start("Computing features", len(train) * self._views + len(validation))
        everyone = peers.count()
        self._train, self._validation = (
            self._cache.fill(
                part.samples(),
                views,
                trunk,
                threads,
                partial(progress.advance, views, views * everyone),
            )
            for part, views in ((train, self._views), (validation, 1))
        )

    def batches(self, epoch: int) -> Iterable[Batch]:
        schedule = self._plan.schedule
        size = schedule.batch_size // peers.count()
        return self._cache.batches(
            self._train, self._views, size, schedule.steps_per_epoch, epoch, schedule.seed
        )

    def answers(self, device: torch.device) -> Iterator[Answer]:
        for images in chunks(self._validation, _VALIDATION_BATCH):
            grid = self._network.head(self._cache.load(images, repeat(0)).to(device).float())
            yield from answers_from_grid(images, grid, self._network.spec)
