"""Labelling on Ray Data: tasks stream to a pool of actors, which read, run and write."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import pyarrow as pa
import ray
import ray.data

from pipeline.core.errors import LookonceError
from pipeline.core.progress import SILENT, Progress
from pipeline.distributed.cluster import DriverEnvironment, ShippedModel, require_shared
from pipeline.distributed.datasets import dataset_of, pack, results_of, unpack
from pipeline.distributed.pools import Pool
from pipeline.distributed.relay import relayed
from pipeline.formats.labels.named import NamedLabels
from pipeline.labelling.labeller import Job, Labeller, Outcome, read_task
from pipeline.labelling.planning import Task
from pipeline.model.engines import Precision, create_engine
from pipeline.model.files import ModelFile

#: While one unit has the engine, the others are being fetched or written.
UNITS_PER_ACTOR = {"cpu": 2, "cuda": 4}


def label_on_cluster(
    tasks: Sequence[Task],
    job: Job,
    model: ModelFile,
    pool: Pool,
    precision: Precision,
    progress: Progress,
) -> Iterator[Outcome]:
    environment, overlap = DriverEnvironment.capture(), UNITS_PER_ACTOR[pool.device]
    dataset = dataset_of((task, None) for task in tasks)
    if any(task.is_large for task in tasks):
        dataset = dataset.map_batches(
            _slice_large_shards,
            fn_args=(job.labels, environment),
            batch_size=None,
            batch_format="pyarrow",
            num_cpus=0,  # the actors hold every core, so a reader that reserved one would never run
            compute=ray.data.TaskPoolStrategy(size=pool.size),
        )
    with relayed(progress) if progress.detailed else nullcontext(SILENT) as ticks:
        dataset = dataset.map_batches(
            LabellingActor,
            fn_constructor_args=(job, ShippedModel.of(model), pool, precision, environment, ticks),
            batch_size=None if pool.device == "cpu" else 1,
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
        for outcome in results_of(dataset):
            if not progress.detailed:
                progress.advance(outcome.work, outcome.tally.images)
            yield outcome


def _slice_large_shards(
    block: pa.Table, labels: NamedLabels | None, environment: DriverEnvironment
) -> Iterator[pa.Table]:
    environment.adopt()
    for task, _ in unpack(block):
        for piece in read_task(task, labels) if task.is_large else [None]:
            yield pack((task, piece))


class LabellingActor:
    """Our own errors go back as results: Ray would bury them in a traceback, or retry for ever."""

    def __init__(
        self,
        job: Job,
        model: ShippedModel,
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
            engine = create_engine(model.arrive(), pool.device, precision, pool.threads)
            self._labeller = Labeller(job, engine, ticks)
        except LookonceError as error:
            self._labeller = error

    def __call__(self, block: pa.Table) -> pa.Table:
        if isinstance(self._labeller, LookonceError):
            return pack(self._labeller)
        [(task, piece)] = unpack(block)
        try:
            return pack(
                self._labeller.label(task, piece, suspect=next(self._calls) < self._suspects)
            )
        except LookonceError as error:
            return pack(error)
