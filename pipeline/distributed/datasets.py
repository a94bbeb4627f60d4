"""Python objects as Ray Data rows, one to a block, so that each is scheduled and retried alone."""

import logging
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.data.exceptions import ExecutionTimeoutError

from pipeline.core.errors import LookonceError
from pipeline.core.progress import SILENT, Progress
from pipeline.distributed.internals import Execution
from pipeline.distributed.shipping import DriverEnvironment
from pipeline.distributed.waiting import Vigil, wait_for_room

STALL_HOURS = 3  # a unit can take a slow model on one core most of an hour
_LOGGERS = ("ray.data", "ray.train")


def pack(item: object) -> pa.Table:
    return pa.table({"item": pa.array([pickle.dumps(item)], pa.large_binary())})


def unpack(block: pa.Table) -> list[Any]:
    return [pickle.loads(item.as_buffer()) for item in block["item"]]


def dataset_of(items: Iterable[object], block_bytes: int = 1) -> ray.data.Dataset:
    """Later steps gather `block_bytes` of results before passing them on: by default, none."""
    dataset = ray.data.from_blocks([pack(item) for item in items])
    context = dataset.context
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = block_bytes
    return dataset


def results_of(dataset: ray.data.Dataset, watch: Callable[[int], None]) -> Iterator[Any]:
    """Each result as it arrives. One that is our own error is raised, as is what `watch` raises."""
    dataset.context.execution_no_progress_timeout_s = STALL_HOURS * 3600
    with Execution(dataset, watch):
        for bundle in dataset.iter_internal_ref_bundles():
            for block in ray.get(bundle.block_refs):
                for result in unpack(block) if block.num_rows else ():
                    if isinstance(result, LookonceError):
                        raise result
                    yield result


def map_on_cluster(
    function: Callable[[Any], Any], items: Sequence[Any], progress: Progress = SILENT
) -> Iterator[Any]:
    """`map`, in no particular order, on the cores that are up or else on one new node."""
    wait_for_room({"CPU": 1}, 1, progress)
    environment, vigil = DriverEnvironment.capture(), Vigil("CPU", progress)

    def call(block: pa.Table) -> Iterator[pa.Table]:
        environment.adopt()
        for item in unpack(block):
            try:
                yield pack(function(item))
            except LookonceError as error:
                yield pack(error)

    dataset = dataset_of(items).map_batches(call, batch_size=None, batch_format="pyarrow")
    return results_of(dataset, lambda _busy: vigil.check())


@contextmanager
def ray_failures_explained(verbose: bool) -> Iterator[None]:
    """Keep Ray's logs off the terminal, and turn what it raises into one line."""
    handlers = [h for name in _LOGGERS for h in logging.getLogger(name).handlers]
    consoles = {h: h.level for h in handlers if h.name == "console" and not verbose}
    for handler in consoles:
        handler.setLevel(logging.CRITICAL)
    try:
        yield
    except ExecutionTimeoutError as error:
        raise LookonceError(
            f"No work finished for {STALL_HOURS} hours. Check `ray status` for what the workers "
            "are waiting for, then run again to resume."
        ) from error
    except ray.exceptions.RayError as error:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        raise LookonceError(
            f"Ray could not finish: {lines[-1] if lines else type(error).__name__} "
            "Run again to resume, with --verbose for Ray's own logs."
        ) from error
    finally:
        for handler, level in consoles.items():
            handler.setLevel(level)
