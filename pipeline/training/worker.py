"""One worker's part of a training run, from the plan to the finished model file."""

import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pipeline.core.progress import SILENT, Progress
from pipeline.detectors.graph import detector
from pipeline.detectors.quantise import Ranges
from pipeline.metrics.ap import average_precision, mean_ap
from pipeline.storage.lease import check_held
from pipeline.storage.registry import MODEL_FILE
from pipeline.training import peers
from pipeline.training.accuracy import calibrate, with_accuracy
from pipeline.training.checkpoint import restore_checkpoint, save_checkpoint
from pipeline.training.feeds import CachedFeed, Feed, Spooled, StreamedFeed, mine
from pipeline.training.history import checkpoint_uri, plot_history, write_history
from pipeline.training.initial import lower_confidence
from pipeline.training.loop import Learner
from pipeline.training.plan import TrainPlan
from pipeline.training.standing import START, Standing
from pipeline.training.stream import Mapper
from pipeline.training.validation import ranking_of
from pipeline.yolov1.networks import Network
from pipeline.yolov1.weights import load_network, save_network

_EPOCH_OVERHEAD = 1.5  # loading, the loss, the optimiser and validation, over the bare passes


def run_worker(
    plan: TrainPlan, device: torch.device, threads: int, mapper: Mapper, progress: Progress
) -> None:
    """Every worker calls this. The first one also reports and writes."""
    progress = progress if peers.rank() == 0 else SILENT
    torch.set_num_threads(threads)
    network, schedule = load_network(plan.start), plan.schedule
    learner = Learner(network, schedule, device, cached=plan.caching is not None)
    validation = Spooled(mine(plan.validation).samples())
    calibration = None
    feed: Feed = StreamedFeed(plan, validation, mapper)
    if plan.caching:
        calibration = plan.start.card.calibration or _calibration(plan, network)
        for_trunk = {name: own for name, own in calibration.items() if name.startswith("trunk.")}
        feed = CachedFeed(plan, validation, for_trunk, learner, threads)
        if calibration != for_trunk and not schedule.gentle:
            calibration = None  # the head has ranges too, and is about to change

    standing = Standing(chooses=plan.chooses_epoch)
    restore_checkpoint(checkpoint_uri(plan.dest), learner, standing)
    if standing.history:
        progress.say(f"Resuming after epoch {len(standing.history)}.")
    remaining = range(len(standing.history), schedule.epochs)
    seconds, one_input = feed.probe()
    torch.set_num_threads(threads)
    steps = len(remaining) * schedule.steps_per_epoch
    seconds += _EPOCH_OVERHEAD * steps * learner.seconds_per_step(one_input)
    progress.say(f"That should take {_roughly(seconds)}.")
    feed.prepare(remaining.start, progress)

    torch.set_num_threads(threads)
    if plan.fine_tunes and not standing.history:
        standing.start = _scores(feed, learner)["map"]
        progress.say(f"The starting model: {plan.measure} {100 * standing.start:.1f}")
    progress.start("Training", steps)
    _train(plan, learner, feed, standing, progress)
    progress.say(f"{standing.verdict()} Measuring it in int8 and fp32.")
    kept = load_network(plan.start).state_dict() if standing.kept_epoch == START else standing.best
    network.load_state_dict(kept, strict=False)
    if plan.caution > 1:
        lower_confidence(network, plan.caution)
    _finish(plan, network, calibration, validation, standing, threads)


def _train(
    plan: TrainPlan, learner: Learner, feed: Feed, standing: Standing, progress: Progress
) -> None:
    schedule, next_save = plan.schedule, 0.0
    while not standing.is_over(schedule.epochs):
        epoch = len(standing.history)
        losses = learner.train_epoch(
            epoch, feed.batches(epoch), lambda: progress.advance(1, schedule.batch_size)
        )
        with learner.averaged():
            standing.record({"losses": losses, **_scores(feed, learner)}, learner)
        progress.say(
            f"Epoch {epoch + 1}/{schedule.epochs}: loss {sum(losses.values()):.3f}, "
            f"{plan.measure} {100 * standing.history[-1]['map']:.1f}"
        )
        if peers.rank() == 0 and (
            time.monotonic() >= next_save or standing.is_over(schedule.epochs)
        ):
            started = time.monotonic()
            check_held(plan.lease)
            save_checkpoint(checkpoint_uri(plan.dest), learner, standing)
            write_history(plan.dest, standing.history)
            # With short epochs and a large network, saving each time would be most of the work.
            next_save = time.monotonic() + 10 * (time.monotonic() - started)


def _finish(
    plan: TrainPlan,
    network: Network,
    calibration: Ranges | None,
    validation: Spooled,
    standing: Standing,
    threads: int,
) -> None:
    card = replace(plan.start.card, calibration=calibration or _calibration(plan, network))
    held_out = mine(plan.validation.without_tiles()).samples if card.tile else validation.__iter__
    card = with_accuracy(card, network, held_out, threads, mine(plan.int8_top_up).samples)
    if plan.by_agreement:
        card = replace(card, accuracy={}, agreement=card.accuracy)
    if peers.rank() == 0:
        check_held(plan.lease)
        plot_history(plan.dest, standing, plan.measure)
        uri, start = f"{plan.dest}/{MODEL_FILE}", plan.start
        save_network(uri, network, card, start.trained_on(), head_only=start.needs_trunk)


def _calibration(plan: TrainPlan, network: Network) -> Ranges:
    return calibrate(detector(network), mine(plan.calibration_images).samples())


def _scores(feed: Feed, learner: Learner) -> dict[str, Any]:
    ranking = ranking_of(feed.answers(learner), learner.network.classes)
    ap = average_precision(ranking, "voc07")
    truths = {name: len(own.truth_images) for name, own in ranking.classes.items()}
    return {
        "map": float(np.nan_to_num(mean_ap(ranking))),
        "ap": {name: float(value[0]) if truths[name] else None for name, value in ap.items()},
        "truths": truths,
    }


def _roughly(seconds: float) -> str:
    if seconds < 90:
        return "a minute or so"
    return (
        f"about {seconds / 60:.0f} minutes"
        if seconds < 6000
        else f"about {seconds / 3600:.0f} hours"
    )
