"""Training, and its data as the job would see it, without Ray."""

import itertools
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import torch

from pipeline.core.progress import Progress
from pipeline.distributed.pools import Pool
from pipeline.inputs.finding import find_input
from pipeline.inputs.slices import read_input
from pipeline.inputs.sources import group_sources
from pipeline.training.dataset import Dataset
from pipeline.training.examples import labelled
from pipeline.training.initial import new_network
from pipeline.training.loop import Batch, Learner, Schedule
from pipeline.training.recipes import RECIPES
from pipeline.training.settings import TrainSettings
from pipeline.training.survey import survey
from pipeline.training.worker import run_worker
from pipeline.yolov1.assignment import assign_cells
from pipeline.yolov1.darknet_cfg import VOC_CLASSES
from tests.support.scenes import COLOURS

SMALL = {"architecture": "test_resnet", "input_size": 128, "pretrained": False}


def surveyed(folder, tile=0):
    groups = list(group_sources(find_input(folder).sources))
    records, remarks, _ = survey((0, groups[0]), None, False, tile=tile)
    return Dataset(groups, None, records), remarks


def batch_of(chosen, spec, recipe, seed=0):
    return Batch.of(RECIPES[recipe].augmenter(spec).columns(chosen, np.random.default_rng(seed)))


def learner_for(
    recipe="tuned", classes=COLOURS, rate=1e-3, epochs=10, steps=1, device="cpu", **options
):
    torch.manual_seed(0)
    network, _ = new_network(TrainSettings(**SMALL | options), recipe, classes)
    sizes = {"epochs": epochs, "steps_per_epoch": steps, "batch_size": 8}
    sizes["moving_average"] = sizes["muon"] = recipe == "tuned"
    return Learner(
        network,
        Schedule(recipe=recipe, learning_rate=rate, unfreeze=99, pretrained=False, **sizes),
        torch.device(device),
    )


def fits_the_papers_grid(photo):
    """YOLOv1 cannot learn two objects whose centres share a cell."""
    learnt = labelled(photo, SimpleNamespace(classes=VOC_CLASSES), learn_difficult=False)
    classes = assign_cells([learnt.objects], 7)[1]
    return (classes >= 0).sum() == (learnt.objects.classes >= 0).sum()


def real_photos(folder, count):
    fitting = filter(fits_the_papers_grid, read_input(find_input(folder)))
    photos = list(itertools.islice(fitting, count))
    return photos, tuple(sorted({o.class_name for photo in photos for o in photo.truth.objects}))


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
