"""Training examples as a Ray Data stream. Its workers come and go, so it must not import torch."""

import time
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import ray.data
from ray.data._internal.execution.execution_callback import ExecutionCallback

from pipeline.annotations.named import NamedLabels
from pipeline.core.boxes import Array
from pipeline.core.limits import MIB
from pipeline.core.threads import chunks
from pipeline.distributed.datasets import dataset_of, unpack
from pipeline.distributed.pools import Pool
from pipeline.distributed.shipping import DriverEnvironment
from pipeline.training.dataset import Dataset, read_chosen
from pipeline.training.examples import shuffled
from pipeline.training.stream import Augmenter

_ROWS_AT_ONCE = 16
_LEAST_ROWS = 2048  # starting the stream takes seconds, so a small data set is repeated in it
_BLOCK_BYTES = 16 * MIB
_READERS_PER_GPU = 12
_LEAST_STEP_SECONDS = 0.1  # what Ray's scheduler waits when any reader is still busy


class Paced(ExecutionCallback):
    """Once every reader is ahead of training, Ray's scheduler would spin and take a whole core."""

    _last_step = 0.0

    def on_execution_step(self, _executor: object) -> None:
        time.sleep(max(0, self._last_step + _LEAST_STEP_SECONDS - time.monotonic()))
        self._last_step = time.monotonic()


def example_stream(
    images: Dataset, augmenter: Augmenter, pool: Pool, environment: DriverEnvironment
) -> ray.data.Dataset:
    passes = max(1, _LEAST_ROWS // len(images))
    groups = dataset_of(list(images.by_group()) * passes, _BLOCK_BYTES).randomize_block_order()
    groups.context.custom_execution_callback_classes = [Paced]
    return groups.map_batches(
        _augment,
        fn_args=(images.labels, augmenter, environment),
        batch_size=None,
        batch_format="pyarrow",
        # On CPUs the workers hold every core, and readers that reserved one would wait for ever.
        num_cpus=1 if pool.gpus else 0,
        compute=ray.data.TaskPoolStrategy(size=pool.size * (_READERS_PER_GPU if pool.gpus else 1)),
    )


def _augment(
    block: pa.Table,
    labels: NamedLabels | None,
    augmenter: Augmenter,
    environment: DriverEnvironment,
) -> Iterator[dict[str, Array]]:
    environment.adopt()
    random = np.random.default_rng()
    for group, images in unpack(block):
        for samples in chunks(shuffled(read_chosen(group, images, labels), random), _ROWS_AT_ONCE):
            yield augmenter.columns(samples, random)
