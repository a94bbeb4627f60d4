"""Timing whole commands, with their memory."""

import itertools
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import psutil

from pipeline.core.records import Sample
from pipeline.inputs.finding import find_input
from pipeline.inputs.slices import read_input


class Timed(NamedTuple):
    seconds: float
    driver_mb: float  # peak resident memory
    actor_mb: float
    driver_cpu_seconds: float
    printed: str


class Labelled(NamedTuple):
    rate: float  # images per second once the first actor has started
    startup: float
    timed: Timed
    precision: str


def timed(*arguments: object, env: dict[str, str] | None = None) -> Timed:
    """Run `python ARGUMENTS`."""
    peaks, cpu, started = {"driver": 0, "actor": 0}, 0.0, time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(
            [sys.executable, *map(str, arguments)], stdout=log, stderr=log, env=env
        )
        actors: list[psutil.Process] = []
        over = threading.Event()
        threading.Thread(target=lambda: (process.wait(), over.set()), daemon=True).start()
        for tick in itertools.count():
            with suppress(psutil.Error):
                if tick % 8 == 7 and not actors:  # walking the process table shows in a rate
                    family = process.children(recursive=True)
                    actors = [p for p in family if "LabellingActor" in "".join(p.cmdline())]
                for role, member in (("driver", process), *(("actor", actor) for actor in actors)):
                    peaks[role] = max(peaks[role], member.memory_info().rss)
                cpu = sum(process.cpu_times()[:2])
            if over.wait(0.25):
                break
        log.seek(0)
        printed = log.read()
    if process.returncode:
        raise subprocess.SubprocessError(printed)
    return Timed(
        time.perf_counter() - started, peaks["driver"] / 1e6, peaks["actor"] / 1e6, cpu, printed
    )


def printed_rate(*arguments: object, env: dict[str, str]) -> float:
    """Run a peer, which prints `rate N`."""
    return float(re.findall(r"^rate (\S+)", timed(*arguments, env=env).printed, re.MULTILINE)[-1])


def lookonce(*arguments: object) -> Timed:
    return timed("-m", "pipeline", *arguments)


def detect(source: object, output: object, *options: object) -> Labelled:
    result = lookonce("detect", source, output, *options)
    run = pd.read_parquet(f"{output}/runs").iloc[-1]
    return Labelled(run.images_per_second, run.startup_seconds, result, run.precision)


def photos_in(folder: Path, count: int | None = None) -> list[Sample]:
    return list(itertools.islice(read_input(find_input(folder)), count))


def show(name: str, figures: str) -> None:
    print(f"{name:<60}{figures}", flush=True)
