"""Speed from one node to eight, with an engine that only sleeps. The nodes share this machine."""

import subprocess
import time
from pathlib import Path

import pandas as pd

from benchmarks.harness import show
from benchmarks.scale import write_shards
from tests.support.servers import ROOT, Cluster
from tests.support.sleeping import detect_command

NODES = 8
SECONDS_PER_IMAGE = 0.012


def run(_photos: Path, scratch: Path) -> None:
    def measure(name: str, shards: int, images: int, padded_to: int = 0) -> tuple[float, float]:
        source, output = write_shards(scratch / name, shards, images, padded_to), scratch / "out"
        started = time.perf_counter()
        command = detect_command(source, output / name, SECONDS_PER_IMAGE)
        subprocess.run(command, env=cluster.environment, check=True)
        seconds, run = (
            time.perf_counter() - started,
            pd.read_parquet(output / name / "runs").iloc[0],
        )
        show(name, f"{run.images_per_second:5.1f}/s, {seconds:.1f} s in all, {run.workers} at once")
        return run.images_per_second, seconds

    def compare(
        name: str, ours: tuple[float, float], other: tuple[float, float], times: int
    ) -> None:
        rate, whole = ours[0] / other[0] / times, other[1] / ours[1]
        show(name, f"{rate:.0%} by rate, {whole:.0%} by the whole command's time")

    with Cluster(PYTHONPATH=str(ROOT)) as cluster:
        cluster.add_node()
        one = measure("1 node, 30 shards", 30, 125)
        for _ in range(NODES - 1):
            cluster.add_node()
        all_nodes = measure(f"{NODES} nodes, {30 * NODES} shards", 30 * NODES, 125)
        compare(f"{NODES} nodes, against linear speed", all_nodes, one, NODES)

        small = measure("2 GB in 40 shards", 40, 500, 100_000)
        large = measure("2 GB in one shard", 1, 20_000, 100_000)
        compare("one shard, against 40", large, small, 1)
