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
SECONDS_PER_IMAGE = 0.01


def run(_photos: Path, scratch: Path) -> None:
    def measure(name: str, shards: int, images: int, padded_to: int = 0) -> tuple[float, float]:
        """Images a second once the first worker has started, and the whole command's seconds."""
        source, output = write_shards(scratch / name, shards, images, padded_to), scratch / "out"
        started = time.perf_counter()
        command = detect_command(source, output / name, SECONDS_PER_IMAGE)
        subprocess.run(command, env=cluster.environment, check=True)
        seconds = time.perf_counter() - started
        [row] = pd.read_parquet(output / name / "runs").itertuples()
        show(name, f"{row.images_per_second:5.1f}/s, {seconds:.1f} s in all, {row.workers} at once")
        return row.images_per_second, seconds

    with Cluster(PYTHONPATH=str(ROOT)) as cluster:
        cluster.add_node()
        alone, _ = measure("1 node, 10 shards", 10, 125)
        for _ in range(NODES - 1):
            cluster.add_node()
        together, _ = measure(f"{NODES} nodes, {28 * NODES} shards", 28 * NODES, 125)
        show(f"{NODES} nodes, against linear speed", f"{together / alone / NODES:.0%}")

        small_rate, small_seconds = measure("2 GB in 40 shards", 40, 500, 100_000)
        rate, seconds = measure("2 GB in one shard", 1, 20_000, 100_000)
        shares = f"{rate / small_rate:.0%} by rate, {small_seconds / seconds:.0%} by time in all"
        show("one shard, against 40", shares)
