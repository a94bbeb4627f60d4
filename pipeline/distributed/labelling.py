"""Labelling on Ray Data: tasks stream to a pool of actors, which read, run and write."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
import ray
import ray.data

from pipeline.annotations.named import NamedLabels
from pipeline.core.errors import LookonceError
from pipeline.core.progress import SILENT, Progress
from pipeline.detectors import Device, Model, Precision
from pipeline.distributed import pools
from pipeline.distributed.cluster import connected
from pipeline.distributed.datasets import (
    dataset_of,
    pack,
    ray_failures_explained,
    results_of,
    unpack,
)
from pipeline.distributed.pools import Pool
from pipeline.distributed.relay import relayed
from pipeline.distributed.shipping import DriverEnvironment, ShippedFiles, require_shared
from pipeline.distributed.watchdog import Watchdog
from pipeline.inputs.slices import Slice
from pipeline.inputs.sources import UNIT_BYTES
from pipeline.labelling.labeller import Job, Labeller, Outcome, read_task
from pipeline.labelling.planning import Task

#: While one unit has the detector, the others are being fetched or written.
UNITS_PER_ACTOR = {"cpu": 2, "cuda": 4}


class Done(NamedTuple):
    task: int
    part: int | None  # None for all that was left of the task
    parts: int
    outcome: Outcome


class Workers:
    """The actors of one run. `device` and `precision` are settled, and neither is `auto`."""

    def __init__(self, model: Model, pool: Pool, precision: Precision, progress: Progress) -> None:
        self.device, self.precision, self.most_at_once = pool.device, precision, pool.size
        self._model, self._pool, self._progress = model, pool, progress

    def label(self, tasks: Sequence[Task], job: Job) -> Iterator[Outcome]:
        """Each task's or slice's outcome, in no particular order."""
        return label_on_cluster(tasks, job, self._model, self._pool, self.precision, self._progress)


@contextmanager
def labelling_workers(
    model: Model,
    tasks: Sequence[Task],
    *,
    device: Device,
    precision: Precision,
    workers: int | None,
    verbose: bool,
    progress: Progress,
) -> Iterator[Workers]:
    """Connect to Ray, and plan a pool that suits `tasks`."""
    model.pin()
    with connected(verbose), ray_failures_explained(verbose):
        capacity = pools.measure_capacity()
        units = sum(-(-task.size // UNIT_BYTES) for task in tasks)
        pool = pools.labelling_pool(capacity, device, workers, units)
        if pool.device == "cuda" and not capacity.gpus:
            progress.say("No GPU is up yet. Asking the cluster for one, and waiting.")
        yield Workers(model, pool, model.choose_precision(pool.device, precision), progress)


def label_on_cluster(
    tasks: Sequence[Task],
    job: Job,
    model: Model,
    pool: Pool,
    precision: Precision,
    progress: Progress,
) -> Iterator[Outcome]:
    environment, left = DriverEnvironment.capture(), dict(enumerate(tasks))
    with relayed(progress) if progress.detailed else nullcontext(SILENT) as ticks:
        actor = job, model, ShippedFiles.of(model.pin()), pool, precision, environment, ticks
        while left:
            watchdog = Watchdog()
            dataset = _labelled(_units(left, job.labels, pool, environment), pool, actor)
            for done in results_of(dataset, watchdog.gives_up):
                watchdog.saw_result(done.outcome.seconds)
                _cross_off(done, left)
                if not progress.detailed:
                    progress.advance(done.outcome.work, done.outcome.tally.images)
                yield done.outcome
            if left and not watchdog.has_given_up:
                raise LookonceError("Ray ended without doing all the work. Run again to resume.")
            if left:
                progress.say("A node was lost. Sharing its work among the others.")


def _cross_off(done: Done, left: dict[int, Task]) -> None:
    if (task := left.pop(done.task, None)) and done.part is not None:
        parts = task.done_parts | {done.part}
        if len(parts) < done.parts:
            left[done.task] = replace(task, done_parts=parts)


def _units(
    tasks: dict[int, Task], labels: NamedLabels | None, pool: Pool, environment: DriverEnvironment
) -> ray.data.Dataset:
    """Rows of a task's number, the task, and a slice of it if it is too large for one actor."""
    dataset = dataset_of((number, task, None) for number, task in tasks.items())
    if not any(task.is_large for task in tasks.values()):
        return dataset
    return dataset.map_batches(
        _slice_large_shards,
        fn_args=(labels, environment),
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=0,  # the actors hold every core, so a reader that reserved one would never run
        compute=ray.data.TaskPoolStrategy(size=pool.size),
    )


def _slice_large_shards(
    block: pa.Table, labels: NamedLabels | None, environment: DriverEnvironment
) -> Iterator[pa.Table]:
    environment.adopt()
    for number, task, _ in unpack(block):
        for piece in read_task(task, labels) if task.is_large else [None]:
            yield pack((number, task, piece))


def _labelled(units: ray.data.Dataset, pool: Pool, actor_arguments: tuple) -> ray.data.Dataset:
    overlap = UNITS_PER_ACTOR[pool.device]
    return units.map_batches(
        LabellingActor,
        fn_constructor_args=actor_arguments,
        batch_size=1 if pool.gpus else None,  # a block is one row, but Ray asks for a size on GPUs
        batch_format="pyarrow",
        num_cpus=pool.cpus,
        num_gpus=pool.gpus or None,
        compute=ray.data.ActorPoolStrategy(
            size=pool.size,
            max_concurrent_calls_per_actor=overlap,
            max_tasks_in_flight_per_actor=overlap,
            enable_true_multi_threading=True,
        ),
    )


class LabellingActor:
    """Our own errors go back as results: Ray would bury them in a traceback, or retry for ever."""

    def __init__(
        self,
        job: Job,
        model: Model,
        files: ShippedFiles,
        pool: Pool,
        precision: Precision,
        environment: DriverEnvironment,
        ticks: Progress,
    ) -> None:
        environment.adopt()
        # Ray gives a restarted actor the tasks that it died on first.
        restarted = ray.get_runtime_context().was_current_actor_reconstructed
        self._suspects = UNITS_PER_ACTOR[pool.device] if restarted else 0
        self._calls = itertools.count()
        self._labeller: Labeller | LookonceError
        try:
            require_shared(job.lease, job.output)
            files.arrive()
            self._labeller = Labeller(job, model.open(pool.device, precision, pool.threads), ticks)
        except LookonceError as error:
            self._labeller = error

    def __call__(self, block: pa.Table) -> pa.Table:
        if isinstance(self._labeller, LookonceError):
            return pack(self._labeller)
        [(number, task, piece)] = unpack(block)
        try:
            outcome = self._labeller.label(task, piece, suspect=next(self._calls) < self._suspects)
        except LookonceError as error:
            return pack(error)
        part, parts = (piece.part, piece.parts) if isinstance(piece, Slice) else (None, 1)
        return pack(Done(number, part, parts, outcome))
