"""The workers' side of labelling. Each row is a task's number, the task, and maybe a slice of it.

Errors go back as results: Ray would bury them in a traceback, or take them for a dead worker.
"""

import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from pipeline.annotations.named import NamedLabels
from pipeline.core.errors import LookonceError
from pipeline.core.progress import Progress
from pipeline.detectors import Detector, Model, Precision
from pipeline.distributed.datasets import pack, unpack
from pipeline.distributed.pools import Pool
from pipeline.distributed.shipping import DriverEnvironment, ShippedFiles, require_shared
from pipeline.inputs.reader import Slice
from pipeline.labelling.labeller import Job, Labeller, Outcome, read_task


@dataclass(frozen=True, kw_only=True)
class Setup:
    """All that an actor is told as it starts."""

    job: Job
    model: Model
    files: ShippedFiles
    pool: Pool
    precision: Precision
    environment: DriverEnvironment
    ticks: Progress
    after_a_death: bool = False  # one of these images may be what killed a worker


class Done(NamedTuple):
    task: int
    part: int | None  # None for all that was left of the task
    parts: int
    outcome: Outcome


def slice_large_shards(
    block: pa.Table, labels: NamedLabels | None, environment: DriverEnvironment
) -> Iterator[pa.Table]:
    """Index a large shard once. Its slices hold bytes only if actors cannot seek to their own."""
    try:
        environment.adopt()
        for number, task, _ in unpack(block):
            for piece in read_task(task, labels, defer=True) if task.is_large else [None]:
                yield pack((number, task, piece))
    except Exception as error:
        yield pack(_reportable(error))


class LabellingActor:
    def __init__(self, setup: Setup) -> None:
        self._suspect = setup.after_a_death
        self._labeller: Labeller | LookonceError
        try:
            setup.environment.adopt()
            require_shared(setup.job.lease, setup.job.output)
            self._labeller = Labeller(setup.job, partial(_open_detector, setup), setup.ticks)
        except Exception as error:
            self._labeller = _reportable(error)

    def __call__(self, block: pa.Table) -> pa.Table:
        [row] = unpack(block)
        if isinstance(row, LookonceError):
            return block
        if isinstance(self._labeller, LookonceError):
            return pack(self._labeller)
        number, task, piece = row
        try:
            outcome = self._labeller.label(task, piece, suspect=self._suspect)
        except Exception as error:
            return pack(_reportable(error))
        part, parts = (piece.part, piece.parts) if isinstance(piece, Slice) else (None, 1)
        return pack(Done(number, part, parts, outcome))


def _open_detector(setup: Setup) -> Detector:
    setup.files.arrive()
    return setup.model.open(setup.pool.device, setup.precision, setup.pool.threads)


def _reportable(error: Exception) -> LookonceError:
    if isinstance(error, LookonceError):
        return error
    traceback.print_exception(error)
    cause = " ".join(f"{type(error).__name__}: {error}".split())
    return LookonceError(
        f"A worker failed with {cause}. Run again to resume, with --verbose for its traceback."
    )
