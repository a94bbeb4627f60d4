"""Labelling on Ray Data: tasks stream to an elastic pool of actors, which read, run and write."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import ray
import ray.data

from pipeline.core.errors import LookonceError
from pipeline.core.names import counted
from pipeline.core.progress import SILENT, Progress
from pipeline.detectors import Device, Model, Precision
from pipeline.distributed.actor import Done, LabellingActor, Setup, slice_large_shards
from pipeline.distributed.cluster import connected
from pipeline.distributed.datasets import dataset_of, ray_failures_explained, results_of
from pipeline.distributed.pools import Pool, first_capacity, labelling_pool
from pipeline.distributed.relay import relayed
from pipeline.distributed.shipping import DriverEnvironment, ShippedFiles
from pipeline.distributed.waiting import Vigil
from pipeline.labelling.labeller import Job, Outcome, unfinished
from pipeline.labelling.planning import Task

#: While one unit has the detector, the others are being fetched or written.
UNITS_PER_ACTOR = {"cpu": 2, "cuda": 4}
MAX_FRUITLESS_ROUNDS = 3
_INDEXERS = 16  # large shards opened at once, for a pool that starts smaller and may grow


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
) -> Iterator["Workers"]:
    """Connect to Ray, wait for a first node if none is up, and plan a pool that suits `tasks`."""
    files = model.pin(progress)
    with connected(verbose), ray_failures_explained(verbose):
        pool = labelling_pool(first_capacity(device, progress), device, workers, _units_in(tasks))
        precision = model.choose_precision(pool.device, precision)
        yield Workers(model, files, pool, precision, progress)


class Workers:
    """The actors of one run. `device` and `precision` are settled, and neither is `auto`.

    An actor that dies is replaced, not restarted: Ray would keep its units for it even when its
    node is gone for good. They are done in a further round, one at a time to an actor.
    """

    def __init__(
        self,
        model: Model,
        files: Sequence[str],
        pool: Pool,
        precision: Precision,
        progress: Progress,
    ) -> None:
        self.device, self.precision, self.most_at_once = pool.device, precision, 0
        self._model, self._files, self._pool, self._progress = model, files, pool, progress
        self._vigil = Vigil("GPU" if pool.gpus else "CPU", progress)

    def label(self, tasks: Sequence[Task], job: Job) -> Iterator[Outcome]:
        """Each task's or slice's outcome, in no particular order."""
        progress, left, fruitless = self._progress, dict(enumerate(tasks)), 0
        with relayed(progress) if progress.detailed else nullcontext(SILENT) as ticks:
            setup = Setup(
                job=job,
                model=self._model,
                files=ShippedFiles.of(self._files),
                pool=self._pool,
                precision=self.precision,
                environment=DriverEnvironment.capture(),
                ticks=ticks,
            )
            while left and fruitless < MAX_FRUITLESS_ROUNDS:
                if setup.after_a_death:
                    progress.say(f"A worker was lost. Going back to {counted(len(left), 'task')}.")
                fruitless += 1
                for done in self._round(left, setup):
                    fruitless = 0
                    _cross_off(done, left)
                    if not progress.detailed:
                        progress.advance(done.outcome.work, done.outcome.tally.images)
                    yield done.outcome
                setup = replace(setup, after_a_death=True)
                # Ray may hand one more unit to an actor that has just died. Let it be another.
                for first in list(left)[:1]:
                    left[first] = left.pop(first)
        for task in left.values():
            yield unfinished(task, _kept_dying(task))

    def _round(self, tasks: dict[int, Task], setup: Setup) -> Iterator[Done]:
        try:
            yield from results_of(_labelled(_rows(tasks, setup), tasks, setup), self._watch)
        except ray.exceptions.ObjectLostError:
            return  # a result went with its node, so its task is still among those left

    def _watch(self, busy_actors: int) -> None:
        self.most_at_once = max(self.most_at_once, busy_actors)
        self._vigil.check()


def _units_in(tasks: Sequence[Task]) -> int:
    return sum(task.units for task in tasks)


def _cross_off(done: Done, left: dict[int, Task]) -> None:
    if (task := left.pop(done.task, None)) and done.part is not None:
        parts = task.done_parts | {done.part}
        if len(parts) < done.parts:
            left[done.task] = replace(task, done_parts=parts)


def _kept_dying(task: Task) -> LookonceError:
    return LookonceError(
        f"Workers kept dying on {task.sources[0].entry.uri}, most likely for want of memory. "
        "Run again with fewer --workers, and with --verbose for Ray's own logs."
    )


def _rows(tasks: dict[int, Task], setup: Setup) -> ray.data.Dataset:
    dataset = dataset_of((number, task, None) for number, task in tasks.items())
    if not (large := sum(task.is_large for task in tasks.values())):
        return dataset
    # Each is a process to start, so there is one for each large shard at most, and one to spare.
    wanted = max(setup.pool.size, min(setup.pool.grows_to or 0, _INDEXERS))
    indexers = min(large + 1, len(tasks), wanted)
    return dataset.map_batches(
        slice_large_shards,
        fn_args=(setup.job.labels, setup.environment),
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=0,  # the actors hold every core, so a reader that reserved one would never run
        compute=ray.data.TaskPoolStrategy(size=indexers),
    )


def _labelled(rows: ray.data.Dataset, tasks: dict[int, Task], setup: Setup) -> ray.data.Dataset:
    pool, units = setup.pool, _units_in(list(tasks.values()))
    size, overlap = (
        min(pool.size, units),
        1 if setup.after_a_death else UNITS_PER_ACTOR[pool.device],
    )
    rows.context.max_errored_blocks = -1  # only a death can fail a call
    rows.context.max_consecutive_actor_init_deaths = size + 16  # a lost node takes several
    rows.context.autoscaling_config.actor_pool_util_upscaling_threshold = 1  # when all are full
    with warnings.catch_warnings(action="ignore"):  # Ray means to withdraw `max_restarts`
        return rows.map_batches(
            LabellingActor,
            fn_constructor_args=(setup,),
            batch_size=1 if pool.gpus else None,  # a block is a row, but GPUs must be given a size
            batch_format="pyarrow",
            num_cpus=pool.cpus,
            num_gpus=pool.gpus or None,
            max_restarts=0,
            compute=ray.data.ActorPoolStrategy(
                initial_size=size,
                min_size=1 if pool.grows_to else size,
                max_size=min(pool.grows_to or size, units),
                max_concurrent_calls_per_actor=overlap,
                max_tasks_in_flight_per_actor=overlap,
                enable_true_multi_threading=True,
            ),
        )
