"""How many workers to run, and what each reserves, from the nodes that are up."""

import math
import time
from dataclasses import dataclass, replace
from typing import NamedTuple

import ray

from pipeline.core.errors import UsageError
from pipeline.core.progress import Progress
from pipeline.detectors import Device
from pipeline.distributed import internals
from pipeline.distributed.waiting import wait_for_room

ACTORS_PER_GPU = 2  # one decodes and writes while the other has the GPU
MAX_ACTOR_CORES = 4  # past this, the threads of one process start to queue for the GIL


class Capacity(NamedTuple):
    cores: list[int]  # free now, by node
    gpus: int  # up now
    can_grow: bool


@dataclass(frozen=True, kw_only=True)
class Pool:
    device: Device
    size: int  # at the start
    threads: int
    cpus: float
    gpus: float = 0
    grows_to: int | None = None  # None for a pool that keeps its size

    @property
    def reserved(self) -> dict[str, float]:
        """What one worker holds."""
        return {"GPU": self.gpus} if self.gpus else {"CPU": self.cpus}


def first_capacity(device: Device, progress: Progress) -> Capacity:
    """Ray does not tell what nodes it could start. So ask for one if need be, and see."""
    total, can_grow = ray.cluster_resources(), not internals.started_by_this_process()
    if device == "cuda" and not total.get("GPU") and not can_grow:
        raise UsageError("--device cuda was given, and this machine has no GPU. Use --device cpu.")
    if device == "cuda" or (device == "auto" and total.get("GPU")):
        wait_for_room({"GPU": 1 / ACTORS_PER_GPU}, 1, progress)
    else:
        wait_for_room({"CPU": 1}, 1, progress)
    return Capacity(_free_cores(), int(ray.cluster_resources().get("GPU", 0)), can_grow)


def _free_cores() -> list[int]:
    # A run that has just ended takes a moment to give its cores back.
    total, deadline = ray.cluster_resources().get("CPU", 0), time.monotonic() + 2
    while ray.available_resources().get("CPU", 0) < total and time.monotonic() < deadline:
        time.sleep(0.05)
    return [count for node in internals.free_by_node() if (count := int(node.get("CPU", 0)))] or [1]


def labelling_pool(capacity: Capacity, device: Device, workers: int | None, units: int) -> Pool:
    """On one machine, `workers` share what there is. On a cluster, they are a limit to growth."""
    most = min(workers or units, units)
    if _uses_gpus(capacity, device):
        gpus = max(capacity.gpus, 1)
        room, per_gpu = gpus * ACTORS_PER_GPU, math.ceil((workers or gpus * ACTORS_PER_GPU) / gpus)
        per_gpu = min(per_gpu, ACTORS_PER_GPU) if capacity.can_grow else per_gpu
        pool = _gpu_pool(_starting_size(capacity, workers, most, room), _share(per_gpu))
    else:
        cores = capacity.cores
        # The widest actor that leaves the fewest cores unused.
        widths = range(1, MAX_ACTOR_CORES + 1)
        width = max(widths, key=lambda w: (sum(count - count % w for count in cores), w))
        room = sum(count // width for count in cores)
        pool = _cpu_pool(cores, _starting_size(capacity, workers, most, room))
    return replace(pool, grows_to=most) if capacity.can_grow else pool


def _starting_size(capacity: Capacity, workers: int | None, most: int, room: int) -> int:
    return most if workers and not capacity.can_grow else min(most, room)


def training_pool(capacity: Capacity, device: Device, workers: int | None) -> Pool:
    """A pool that may need more nodes than are up."""
    if not _uses_gpus(capacity, device):
        pool = _cpu_pool(capacity.cores, workers or len(capacity.cores))
        return replace(pool, cpus=max(pool.cpus, 1)) if capacity.can_grow else pool
    size = workers or max(capacity.gpus, 1)
    if size > capacity.gpus and not capacity.can_grow:
        raise UsageError(
            f"--workers {size} needs a GPU each, and this machine has {capacity.gpus}. "
            "Lower it, or use --device cpu."
        )
    return _gpu_pool(size, 1)


def _uses_gpus(capacity: Capacity, device: Device) -> bool:
    return device == "cuda" or (device == "auto" and capacity.gpus > 0)


def _gpu_pool(size: int, gpus: float) -> Pool:
    """No cores are reserved, so a GPU node with few of them can never hold a worker back."""
    return Pool(device="cuda", size=size, threads=MAX_ACTOR_CORES, cpus=0, gpus=gpus)


def _cpu_pool(cores: list[int], size: int) -> Pool:
    """`size` workers, each as wide as still lets them all be placed."""
    fitting = [w for w in range(1, max(cores) + 1) if sum(count // w for count in cores) >= size]
    if fitting:
        return Pool(device="cpu", size=size, threads=fitting[-1], cpus=fitting[-1])
    return Pool(device="cpu", size=size, threads=1, cpus=_share(math.ceil(size / sum(cores))))


def _share(sharers: int) -> float:
    return math.floor(1000 / sharers) / 1000
