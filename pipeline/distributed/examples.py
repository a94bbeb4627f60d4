"""Augmenting batches as Ray tasks. Their workers come and go, so this must not import torch."""

from collections.abc import Iterable, Iterator

import ray

from pipeline.core.threads import threaded_map
from pipeline.distributed.pools import Pool
from pipeline.training.stream import Augmenter, Columns, Draw

_TASKS_PER_GPU = 12


def augment_on_cluster(
    pool: Pool, augmenter: Augmenter, draws: Iterable[Draw]
) -> Iterator[Columns]:
    """A `Mapper` for one training worker."""
    if pool.cpus or not ray.cluster_resources().get("CPU"):  # no core is left for tasks
        return threaded_map(augmenter, draws, threads=1)
    # DEFAULT takes the tasks out of the worker's placement group, which reserves no cores.
    task = ray.remote(num_cpus=1, scheduling_strategy="DEFAULT")(_augment)
    # More waiting tasks than cores would make the autoscaler rent nodes for them.
    at_once = min(_TASKS_PER_GPU, max(1, int(ray.cluster_resources()["CPU"]) // pool.size))
    return threaded_map(lambda draw: ray.get(task.remote(augmenter, draw)), draws, at_once)


def _augment(augmenter: Augmenter, draw: Draw) -> Columns:
    return augmenter(draw)
