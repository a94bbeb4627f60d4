"""Training, and its data as the job would see it, without Ray."""

from contextlib import nullcontext

import torch

from pipeline.core.progress import Progress
from pipeline.distributed.pools import Pool
from pipeline.inputs.sources import find_input, group_sources
from pipeline.training.dataset import Dataset, survey
from pipeline.training.worker import run_worker

SMALL = {"architecture": "test_resnet", "input_size": 128, "pretrained": False}


def surveyed(folder, tile=0):
    groups = list(group_sources(find_input(folder).sources))
    records, remarks, _ = survey((0, groups[0]), None, False, tile=tile)
    return Dataset(groups, None, records), remarks


def train_in_process(monkeypatch, threads=1):
    """Have `pipeline.train` do its tasks and its worker's part in this process."""

    def work(plan, pool, progress):
        run_worker(plan, torch.device("cpu"), threads, map, progress)

    pool = Pool(device="cpu", size=1, threads=threads, cpus=threads)
    for name, replacement in {
        "cluster.connected": lambda *_, **__: nullcontext(),
        "datasets.map_on_cluster": lambda function, items, _progress: map(function, items),
        "training.gather_pool": lambda *_: pool,
        "training.train_on_cluster": work,
    }.items():
        monkeypatch.setattr(f"pipeline.distributed.{name}", replacement)


class Listener(Progress):
    def __init__(self):
        self.said = ""

    def say(self, message):
        self.said += message + "\n"
