"""How many workers to run, and what each reserves, from what the cluster has or can grow to."""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

import ray
from ray._private import state

from pipeline.core.errors import UsageError
from pipeline.detectors import Device
from pipeline.distributed.cluster import is_embedded

ACTORS_PER_GPU = 2  # one decodes and writes while the other has the GPU
MAX_ACTOR_CORES = 4  # past this, the threads of one process start to queue for the GIL
_UNBOUNDED_GROUP = 16  # nodes to ask of a group that states no maximum


class Capacity(NamedTuple):
    cores: list[int]  # free now, by node
    gpus: int  # up now
    possible_gpus: int  # once the autoscaler has added all that it may
    can_grow: bool


@dataclass(frozen=True, kw_only=True)
class Pool:
    device: Device
    size: int
    threads: int
    cpus: float
    gpus: float = 0


def measure_capacity() -> Capacity:
    total = ray.cluster_resources()
    # A run that has just ended takes a moment to give its cores back.
    deadline = time.monotonic() + 2
    while (
        ray.available_resources().get("CPU", 0) < total.get("CPU", 0)
        and time.monotonic() < deadline
    ):
        time.sleep(0.05)
    free = [int(node.get("CPU", 0)) for node in state.available_resources_per_node().values()]
    installed = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    config = state.state.get_cluster_config()
    possible = sum(
        group.resources.get("GPU", 0)
        * (group.max_count if group.max_count >= 0 else _UNBOUNDED_GROUP)
        for group in (config.node_group_configs if config else ())
    )
    gpus = int(total.get("GPU", 0))
    cores = [count for count in (free if any(free) else installed) if count]
    return Capacity(cores, gpus, max(gpus, int(possible)), can_grow=not is_embedded())


def choose_device(capacity: Capacity, device: Device) -> Device:
    if device == "cuda" and not capacity.possible_gpus and not capacity.can_grow:
        raise UsageError("--device cuda was given, and this machine has no GPU. Use --device cpu.")
    return device if device != "auto" else "cuda" if capacity.possible_gpus else "cpu"


def labelling_pool(capacity: Capacity, device: Device, workers: int | None, units: int) -> Pool:
    if choose_device(capacity, device) == "cuda":
        gpus = capacity.possible_gpus or workers or 1
        size = workers or min(gpus * ACTORS_PER_GPU, units)
        per_gpu = math.ceil(size / gpus) if workers else ACTORS_PER_GPU
        # No cores are reserved, so a GPU node with few of them can never hold an actor back.
        share = math.floor(1000 / per_gpu) / 1000
        return Pool(device="cuda", size=size, threads=MAX_ACTOR_CORES, cpus=0, gpus=share)

    cores = capacity.cores or [1]
    # The widest actor that leaves the fewest cores unused.
    width = max(range(1, MAX_ACTOR_CORES + 1), key=lambda w: (sum(c - c % w for c in cores), w))
    return _cpu_pool(cores, workers or min(sum(count // width for count in cores), units))


def training_pool(capacity: Capacity, device: Device, workers: int | None) -> Pool:
    if choose_device(capacity, device) == "cpu":
        cores = capacity.cores or [1]
        return _cpu_pool(cores, workers or len(cores))
    size = workers or capacity.gpus or 1
    if size > capacity.possible_gpus > 0:
        raise UsageError(
            f"--workers {size} needs a GPU each, and the cluster has {capacity.possible_gpus}. "
            "Lower it, or use --device cpu."
        )
    return Pool(device="cuda", size=size, threads=MAX_ACTOR_CORES, cpus=0, gpus=1)


def _cpu_pool(cores: list[int], size: int) -> Pool:
    """`size` workers, each as wide as still lets them all be placed."""
    fitting = [w for w in range(1, max(cores) + 1) if sum(count // w for count in cores) >= size]
    if fitting:
        return Pool(device="cpu", size=size, threads=fitting[-1], cpus=fitting[-1])
    share = math.floor(1000 / math.ceil(size / sum(cores))) / 1000
    return Pool(device="cpu", size=size, threads=1, cpus=share)
