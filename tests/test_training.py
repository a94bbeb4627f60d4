"""The training loop without Ray, and the job on it."""

import itertools
import multiprocessing
import os
import signal
import subprocess
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import pipeline
from pipeline.core import boxes as box
from pipeline.core.errors import LookonceError, UsageError
from pipeline.core.progress import Progress
from pipeline.core.records import Sample, TrueObject, Truth
from pipeline.formats.slices import read_input
from pipeline.formats.sources import find_input, group_sources
from pipeline.metrics.ap import mean_ap
from pipeline.model.engines.cpu import CpuEngine
from pipeline.model.engines.graph import TorchRunner, detector
from pipeline.model.files import open_model
from pipeline.model.grid import Targets
from pipeline.training.augment import paper_view, tuned_view, view_objects, view_pixels
from pipeline.training.checkpoint import Standing, restore_checkpoint, save_checkpoint
from pipeline.training.dataset import Dataset, hold_out, refuse_overlap, survey
from pipeline.training.examples import labelled
from pipeline.training.initial import extended_network, new_network
from pipeline.training.loop import Batch, Learner, Schedule
from pipeline.training.recipes import RECIPES
from pipeline.training.settings import TrainSettings
from pipeline.training.validation import answers_from_engine, ranking_of
from tests.support.results import command, lookonce, table
from tests.support.scenes import COLOURS, labelled_files, put, scene, shard
from tests.support.servers import kill_tree, wait_until

CPU = torch.device("cpu")
SMALL = {"architecture": "test_resnet", "input_size": 128, "pretrained": False}


def samples(count):
    shown = map(scene, range(count))
    return [
        Sample("", "", "", s.png(), Truth(tuple(TrueObject(*o) for o in s.objects))) for s in shown
    ]


def batch_of(chosen, spec, recipe, seed=0):
    return Batch.of(RECIPES[recipe].augmenter(spec).columns(chosen, np.random.default_rng(seed)))


def learner_for(recipe="tuned", classes=COLOURS, rate=1e-3, epochs=10, **options):
    torch.manual_seed(0)
    network, _ = new_network(TrainSettings(**SMALL | options), recipe, classes)
    sizes = {"epochs": epochs, "steps_per_epoch": 1, "batch_size": 8}
    return Learner(
        network,
        Schedule(recipe=recipe, learning_rate=rate, unfreeze=99, pretrained=False, **sizes),
        CPU,
    )


def surveyed(folder):
    groups = list(group_sources(find_input(folder).sources))
    records, remarks = survey((0, groups[0]), None, False)
    return Dataset(groups, None, records), remarks


@given(st.integers(0, 10_000), st.sampled_from([tuned_view, paper_view]))
def test_a_views_boxes_follow_its_pixels(seed, draw_view):
    picture = Image.new("RGB", (200, 100))
    picture.paste((255, 255, 255), (50, 40, 120, 70))
    view = draw_view(np.random.default_rng(seed))
    boxes, _ = view_objects(view, box.as_boxes([0.25, 0.4, 0.6, 0.7]), np.zeros(1))
    bright = Image.fromarray(
        view_pixels(view._replace(colour=None), picture, 128)[..., 0] > 150
    ).getbbox()
    np.testing.assert_allclose(128 * boxes, np.tile(bright or (0,) * 4, (len(boxes), 1)), atol=1.6)


def test_crowds_and_boxes_without_area_are_not_learnt():
    objects = [
        ("red", [9, 9, 10, 10]),
        ("red", [0, 0, 50, 50], False, True),
        ("blue", [140, 80, 200, 120]),
    ]
    sample = replace(samples(1)[0], truth=Truth(tuple(TrueObject(*o) for o in objects)))
    np.testing.assert_allclose(
        labelled(sample, learner_for().network.spec).boxes, [[140 / 160, 80 / 96, 1, 1]]
    )


@pytest.mark.parametrize("recipe", ["tuned", "paper"])
@pytest.mark.parametrize("architecture", ["detr", "yolov1-tiny", "test_resnet", "test_vit"])
def test_each_recipe_lowers_its_loss_on_each_architecture(recipe, architecture):
    learner = learner_for(recipe, architecture=architecture, input_size=64, rate=3e-4)
    batch = batch_of(samples(4), learner.network.spec, recipe)
    losses = [sum(learner.train_epoch(epoch, [batch]).values()) for epoch in range(6)]
    assert losses[-1] < 0.98 * losses[0]


def _step_with_frozen_norms(rank, workers, folder):
    if workers > 1:
        torch.distributed.init_process_group(
            "gloo", f"file://{folder}/meeting", world_size=workers, rank=rank
        )
    learner = learner_for("paper")
    learner.network.eval()
    inputs, targets = batch_of(samples(8), learner.network.spec, "paper")
    before = torch.nn.utils.parameters_to_vector(
        p.contiguous() for p in learner.network.parameters()
    )
    learner.step(Batch(inputs[rank::workers], Targets(*(t[rank::workers] for t in targets))), 0.5)
    after = torch.nn.utils.parameters_to_vector(
        p.contiguous() for p in learner.network.parameters()
    )
    np.save(f"{folder}/{workers}-{rank}.npy", (after - before).detach().numpy())


def test_two_workers_make_the_update_that_one_makes(tmp_path):
    spawn = multiprocessing.get_context("spawn")
    peers = [
        spawn.Process(target=_step_with_frozen_norms, args=(rank, 2, tmp_path)) for rank in (0, 1)
    ]
    [peer.start() for peer in peers]
    _step_with_frozen_norms(0, 1, tmp_path)
    [peer.join() for peer in peers]
    alone = np.load(tmp_path / "1-0.npy")
    assert np.abs(alone).max() > 1e-4
    for rank in (0, 1):
        np.testing.assert_allclose(np.load(tmp_path / f"2-{rank}.npy"), alone, atol=2e-7)


@pytest.mark.parametrize("recipe", ["tuned", "paper"])
def test_a_checkpoint_resumes_exactly(recipe, tmp_path):
    first, second, standing = learner_for(recipe), learner_for(recipe), Standing()
    batch = batch_of(samples(4), first.network.spec, recipe)
    for epoch, score in enumerate([0.5, 0.2]):
        standing.record({"losses": first.train_epoch(epoch, [batch]), "map": score}, first)
    save_checkpoint(str(tmp_path / "c"), first, standing)
    restored = restore_checkpoint(str(tmp_path / "c"), second)
    assert restored.history == standing.history and restored.best_epoch == 0
    first.train_epoch(2, [batch]), second.train_epoch(2, [batch])
    torch.testing.assert_close(second.learnt_state(), first.learnt_state(), atol=0, rtol=0)
    torch.testing.assert_close(restored.best, standing.best)


def test_divergence_stops_training():
    learner = learner_for("paper", rate=1e38)
    with pytest.raises(LookonceError, match="diverged"):
        learner.train_epoch(1, [batch_of(samples(2), learner.network.spec, "paper")] * 3)


def test_fine_tuning_keeps_every_class_and_its_answers(model):
    network = extended_network(open_model(model), "paper", ("BLUE", "yellow"))
    images = torch.rand(1, 3, 64, 64)
    assert network.classes == (*COLOURS, "yellow")
    torch.testing.assert_close(network(images)[..., :8], pipeline.load_model(model)(images))


def test_the_held_out_tenth_goes_by_content(tmp_path):
    files = labelled_files(range(100))
    files |= {f"copy/{name}": data for name, data in files.items()} | {"plain.png": scene(0).png()}
    dataset, remarks = surveyed(put(tmp_path, files))
    training, validation = hold_out(dataset)
    assert 8 <= len(validation) <= 36 and len(training) + len(validation) == 200
    assert remarks == {"an image without labels was left out": 1}
    refuse_overlap(training, validation)
    with pytest.raises(UsageError, match="share"):
        refuse_overlap(dataset, validation)


class KillsAWorker(Progress):
    def __init__(self):
        self.lines = []

    def say(self, message):
        self.lines.append(message)
        if message.startswith("Epoch 3/") and not any("Resuming" in line for line in self.lines):
            family = psutil.Process().children(recursive=True)
            worker = next(
                p
                for p in family
                if p.is_running() and "RayTrainWorker" in p.name() + "".join(p.cmdline())
            )
            os.kill(worker.pid, signal.SIGKILL)


def test_two_workers_stream_from_s3_to_a_model_that_detect_uses(ray_cluster, bucket, detect):
    put(bucket, {f"in/{n}.tar": shard(range(40 * n, 40 * n + 40)) for n in range(3)})
    options = SMALL | {
        "epochs": 8,
        "learning_rate": 0.01,
        "val": put(f"{bucket}/val", labelled_files(range(200, 221))),
    }
    trained = pipeline.train(f"{bucket}/in", f"{bucket}/model", workers=2, **options).model
    scores = table(bucket, "model/ap").groupby("epoch").ap.mean()
    assert trained.card.validation_images == 21 and len(trained.trained_on()) == 120
    assert (
        trained.card.accuracy["fp32"] == pytest.approx(scores.max(), abs=0.005)
        and scores.max() > 0.3
    )
    assert set(table(bucket, "model/losses").term) == {"box", "object", "no_object", "class"}

    run = detect(f"{bucket}/val", f"{bucket}/out", model=f"{bucket}/model", precision="int8")
    assert run.mean_ap() == pytest.approx(trained.card.accuracy["int8"], abs=1e-9)
    with pytest.raises(UsageError, match=r"another training.*epochs"):
        pipeline.train(f"{bucket}/in", f"{bucket}/model", **options | {"epochs": 9})


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_killed_worker_or_driver_ends_as_an_undisturbed_run_does(ray_cluster, model, tmp_path):
    put(tmp_path / "in", {"a.tar": shard(range(600), 3)})
    options = {"from_model": model, "recipe": "tuned", "epochs": 30, "views": 3, "name": "same"}
    calm = pipeline.train(tmp_path / "in", tmp_path / "calm", workers=2, **options).model
    killer = KillsAWorker()
    disturbed = pipeline.train(
        tmp_path / "in", tmp_path / "worker", workers=2, progress=killer, **options
    ).model
    assert any("Resuming" in line for line in killer.lines)

    flags = [f"--{name.replace('_model', '')}={value}" for name, value in options.items()]
    arguments = "train", tmp_path / "in", tmp_path / "driver", "--workers=2", *flags
    driver = subprocess.Popen(command(*arguments))
    wait_until((tmp_path / "driver/losses").exists)
    kill_tree(driver)
    assert "Resuming" in lookonce(*arguments, check=True).stderr
    assert calm.id == disturbed.id == open_model(tmp_path / "driver").id


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.xfail(reason="platelets are smaller than a cell of the default grid")
def test_blood_cells_with_default_settings(ray_cluster, data, tmp_path):
    pipeline.train(data / "bccd.tar", tmp_path / "model", split="train", val_split="val")
    run = pipeline.detect(
        data / "bccd.tar", tmp_path / "out", model=tmp_path / "model", split="test"
    )
    print(run.precision, run.mean_ap())
    assert run.mean_ap() >= 0.8


def real_photos(data, count):
    photos = list(itertools.islice(read_input(find_input(data / "voc/train")), count))
    return photos, tuple(sorted({o.label for photo in photos for o in photo.truth.objects}))


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.xfail(reason="400 steps on a 3 by 3 grid reach only 60 mAP")
def test_the_papers_recipe_fits_sixteen_photos(data):
    photos, classes = real_photos(data, 16)
    learner = learner_for(
        "paper", classes, 0.005 / 4, 400, architecture="yolov1-tiny", input_size=192
    )
    spec = learner.network.spec
    for epoch in range(400):
        learner.train_epoch(epoch, [batch_of(photos, spec, "paper", epoch)])
    engine = CpuEngine(spec, TorchRunner(detector(learner.network), "fp32"), 2)
    score = mean_ap(ranking_of(answers_from_engine(photos, engine, spec), classes))
    print(score)
    assert score > 0.9


@pytest.mark.slow
def test_the_papers_full_network_learns(data):
    photos, classes = real_photos(data, 2)
    learner = learner_for("paper", classes, 0.005 / 32, architecture="yolov1", input_size=448)
    batch = batch_of(photos, learner.network.spec, "paper")
    losses = [sum(learner.train_epoch(epoch, [batch]).values()) for epoch in range(8)]
    print(losses)
    assert losses[-1] < 0.8 * losses[0]
