"""Training on Ray Train, fed by Ray Data."""

import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import ray.train
import ray.train.torch
from ray.train.torch import TorchTrainer

from pipeline.core.errors import LookonceError, StorageError, UsageError
from pipeline.core.limits import MIB
from pipeline.core.progress import Progress
from pipeline.distributed.datasets import dataset_of, unpack
from pipeline.distributed.pools import Pool
from pipeline.distributed.relay import relayed
from pipeline.distributed.shipping import DriverEnvironment, ShippedModel, require_shared
from pipeline.formats.labels.named import NamedLabels
from pipeline.model.spec import ModelSpec
from pipeline.training import peers
from pipeline.training.dataset import read_chosen
from pipeline.training.examples import shuffled
from pipeline.training.loop import Batch
from pipeline.training.plan import TrainPlan
from pipeline.training.stream import as_batch, augmented
from pipeline.training.validation import chunks
from pipeline.training.worker import run_worker

MAX_RESTARTS = 5
_ROWS_PER_BLOCK = 16
_BLOCK_BYTES = 16 * MIB
_SHUFFLE_ROWS = 256  # mixes the shards that are being read at once
_READERS_PER_GPU = 12


def train_on_cluster(plan: TrainPlan, pool: Pool, progress: Progress) -> None:
    """Ray Train restarts dead workers. They resume from our own checkpoint in DEST."""
    environment, start = DriverEnvironment.capture(), ShippedModel.of(plan.start)
    reserved = {name: amount for name, amount in (("CPU", pool.cpus), ("GPU", pool.gpus)) if amount}
    with relayed(progress) as remote_progress, tempfile.TemporaryDirectory() as scratch:
        trainer = TorchTrainer(
            partial(_work, ray.put(plan), start, pool, environment, remote_progress),
            scaling_config=ray.train.ScalingConfig(
                num_workers=pool.size, use_gpu=pool.device == "cuda", resources_per_worker=reserved
            ),
            run_config=ray.train.RunConfig(
                name=f"lookonce-{uuid.uuid4().hex[:8]}",
                storage_path=scratch,
                failure_config=ray.train.FailureConfig(max_failures=MAX_RESTARTS),
            ),
            datasets={} if plan.caching else {"train": _examples(plan, pool, environment)},
        )
        try:
            outcome = trainer.fit().return_value
        except ray.train.TrainingFailedError as error:
            raise LookonceError(
                f"Training failed {MAX_RESTARTS + 1} times: {str(error).strip().splitlines()[-1]} "
                "Run again to resume, with --verbose for Ray's own logs."
            ) from error
    if isinstance(outcome, LookonceError):
        raise outcome


def _work(
    plan_ref: Any,
    start: ShippedModel,
    pool: Pool,
    environment: DriverEnvironment,
    progress: Progress,
) -> LookonceError | None:
    environment.adopt()
    plan: TrainPlan = ray.get(plan_ref)

    def stream() -> Iterator[Batch]:
        size = plan.schedule.batch_size // pool.size
        batches = ray.train.get_dataset_shard("train").iter_batches(
            batch_size=size, drop_last=True, local_shuffle_buffer_size=max(_SHUFFLE_ROWS, size)
        )
        return map(as_batch, batches)

    refusals = []
    try:
        require_shared(plan.lease, plan.dest)
    except UsageError as error:
        refusals.append(error)
    for refusal in peers.pooled(refusals):  # all stop together, or the rest would wait for one
        return refusal

    try:
        plan = replace(plan, start=start.arrive())
        run_worker(
            plan,
            ray.train.torch.get_device(),
            pool.threads,
            None if plan.caching else stream,
            progress,
        )
    except StorageError:
        raise  # worth a restart
    except LookonceError as error:
        return error
    return None


def _examples(plan: TrainPlan, pool: Pool, environment: DriverEnvironment) -> ray.data.Dataset:
    groups = dataset_of(plan.train.by_group(), _BLOCK_BYTES).randomize_block_order()
    return groups.map_batches(
        _augment,
        fn_args=(plan.train.labels, plan.start.spec, plan.schedule.recipe, environment),
        batch_size=None,
        batch_format="pyarrow",
        # On CPUs the workers hold every core, and readers that reserved one would wait for ever.
        num_cpus=1 if pool.device == "cuda" else 0,
        compute=ray.data.TaskPoolStrategy(size=pool.size * (_READERS_PER_GPU if pool.gpus else 2)),
    )


def _augment(
    block: pa.Table,
    labels: NamedLabels | None,
    spec: ModelSpec,
    recipe: str,
    environment: DriverEnvironment,
) -> Iterator[dict[str, Any]]:
    environment.adopt()
    random = np.random.default_rng()
    for group, images in unpack(block):
        samples = shuffled(read_chosen(group, images, labels), random)
        for rows in chunks(augmented(samples, spec, recipe, random), _ROWS_PER_BLOCK):
            yield {name: np.stack([row[name] for row in rows]) for name in rows[0]}
