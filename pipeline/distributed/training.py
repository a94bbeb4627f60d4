"""Training on Ray Train."""

import tempfile
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import ray
import ray.train
import ray.train.torch
from ray.train.torch import TorchTrainer

from pipeline.core.errors import LookonceError, StorageError, UsageError
from pipeline.core.progress import Progress
from pipeline.detectors import Device
from pipeline.distributed.examples import augment_on_cluster
from pipeline.distributed.pools import Pool, first_capacity, training_pool
from pipeline.distributed.relay import relayed
from pipeline.distributed.shipping import DriverEnvironment, ShippedFiles, require_shared
from pipeline.distributed.waiting import wait_for_room
from pipeline.training import peers
from pipeline.training.plan import TrainPlan
from pipeline.training.worker import run_worker

MAX_RESTARTS = 5
#: torch allocates each step's activations anew, and glibc would ask the kernel for them each time.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
}


def gather_pool(device: Device, workers: int | None, progress: Progress) -> Pool:
    """The pool to train on, once the cluster has room for all of it."""
    pool = training_pool(first_capacity(device, progress), device, workers)
    wait_for_room(pool.reserved, pool.size, progress)
    return pool


def train_on_cluster(plan: TrainPlan, pool: Pool, progress: Progress) -> None:
    """Ray Train restarts dead workers. They resume from our own checkpoint in DEST."""
    environment, start = DriverEnvironment.capture(), ShippedFiles.of(plan.start.pin())
    with relayed(progress) as remote_progress:
        work = partial(_work, ray.put(plan), start, pool, environment, remote_progress)
        for starts_left in reversed(range(MAX_RESTARTS + 1)):
            try:
                outcome = _fit(work, pool)
                break
            except ray.train.TrainingFailedError as error:
                if not (starts_left and isinstance(error, ray.train.ControllerError)):
                    cause = str(error).strip().splitlines()[-1]
                    raise LookonceError(
                        f"Training failed {MAX_RESTARTS + 1} times: {cause} "
                        "Run again to resume, with --verbose for Ray's own logs."
                    ) from error
            wait_for_room(pool.reserved, pool.size, progress)
    if isinstance(outcome, LookonceError):
        raise outcome


def _fit(work: Callable[[], LookonceError | None], pool: Pool) -> LookonceError | None:
    """Raises `ControllerError` if the workers find no room. Ray would wait silently, for ever."""
    failures = ray.train.FailureConfig(max_failures=MAX_RESTARTS, controller_failure_limit=0)
    with tempfile.TemporaryDirectory() as scratch:
        trainer = TorchTrainer(
            work,
            scaling_config=ray.train.ScalingConfig(
                num_workers=pool.size,
                use_gpu=pool.device == "cuda",
                resources_per_worker=pool.reserved,
            ),
            run_config=ray.train.RunConfig(
                name=f"lookonce-{uuid.uuid4().hex[:8]}",
                storage_path=scratch,
                worker_runtime_env={"env_vars": KEEP_FREED_MEMORY},
                failure_config=failures,
            ),
        )
        return trainer.fit().return_value


def _work(
    plan_ref: Any,
    start: ShippedFiles,
    pool: Pool,
    environment: DriverEnvironment,
    progress: Progress,
) -> LookonceError | None:
    environment.adopt()
    plan: TrainPlan = ray.get(plan_ref)

    refusals = []
    try:
        require_shared(plan.lease, plan.dest)
    except UsageError as error:
        refusals.append(error)
    for refusal in peers.all_gather(refusals):  # all stop together, or the rest would wait for one
        return refusal

    try:
        start.arrive()
        plan = replace(plan, start=plan.start.in_cache())
        run_worker(
            plan,
            ray.train.torch.get_device(),
            pool.threads,
            partial(augment_on_cluster, pool),
            progress,
        )
    except StorageError:
        raise  # worth a restart
    except LookonceError as error:
        return error
    return None
