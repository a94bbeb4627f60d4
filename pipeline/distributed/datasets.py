"""Python objects as Ray Data rows, one to a block, so that each is scheduled and retried alone."""

import logging
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.data.exceptions import ExecutionTimeoutError

from pipeline.core.errors import LookonceError
from pipeline.core.progress import SILENT, Progress
from pipeline.distributed.shipping import DriverEnvironment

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


def results_of(
    dataset: ray.data.Dataset, gives_up: Callable[[], bool] = lambda: False
) -> Iterator[Any]:
    """Each result as it arrives, until `gives_up`. One that is our own error is raised."""
    # The public iterators hide the executor, which is the only way to stop one that is stuck.
    bundles, _, executor = dataset._execute_to_iterator(capture_executor=False)
    over = threading.Event()

    def watch() -> None:
        while not over.wait(1):
            if gives_up():
                executor.shutdown(force=True)
                return

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        for bundle in bundles:
            for block in ray.get(bundle.block_refs):
                for result in unpack(block) if block.num_rows else ():
                    if isinstance(result, LookonceError):
                        raise result
                    yield result
    finally:
        over.set()
        watcher.join()
        executor.shutdown(force=True)


def map_on_cluster(
    function: Callable[[Any], Any], items: Sequence[Any], progress: Progress = SILENT
) -> Iterator[Any]:
    """`map`, in no particular order."""
    environment = DriverEnvironment.capture()

    def call(block: pa.Table) -> Iterator[pa.Table]:
        environment.adopt()
        for item in unpack(block):
            try:
                yield pack(function(item))
            except LookonceError as error:
                yield pack(error)

    return results_of(dataset_of(items).map_batches(call, batch_size=None, batch_format="pyarrow"))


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
            "No work finished for 30 minutes. Check that the cluster has, or can start, "
            "the workers that this needs, then run again to resume."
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
