"""The training loop and its data, without Ray."""

import multiprocessing
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import pipeline
from pipeline.core import boxes as box
from pipeline.core.errors import LookonceError, UsageError
from pipeline.core.records import Sample, TrueObject, Truth
from pipeline.detectors.graph import detector
from pipeline.training import accuracy
from pipeline.training.accuracy import shifted
from pipeline.training.augment import (
    mosaic,
    paper_view,
    quarters,
    tuned_view,
    view_objects,
    view_pixels,
)
from pipeline.training.checkpoint import restore_checkpoint, save_checkpoint
from pipeline.training.division import hold_out, refuse_overlap
from pipeline.training.examples import balanced_order, labelled
from pipeline.training.features import FeatureCache
from pipeline.training.initial import extended_network
from pipeline.training.loop import Batch
from pipeline.training.recipes import RECIPES
from pipeline.training.standing import Standing
from pipeline.yolov1.assignment import EMPTY, IGNORED, Objects
from pipeline.yolov1.files import open_model_file
from pipeline.yolov1.grid import Targets, encode
from pipeline.yolov1.losses import tuned_loss
from pipeline.yolov1.spec import ModelCard
from tests.support.models import certain, colour_network
from tests.support.scenes import COLOURS, encoded, labelled_files, put, scene
from tests.support.training import batch_of, learner_for, real_photos, surveyed


def samples(count):
    shown = map(scene, range(count))
    return [
        Sample("", "", "", s.png(), Truth(tuple(TrueObject(*o) for o in s.objects))) for s in shown
    ]


@given(st.integers(0, 10_000), st.sampled_from([tuned_view, paper_view]))
def test_a_views_boxes_follow_its_pixels(seed, draw_view):
    picture = Image.new("RGB", (200, 100))
    picture.paste((255, 255, 255), (50, 40, 120, 70))
    view = draw_view(np.random.default_rng(seed))
    white = certain(box.as_boxes([0.25, 0.4, 0.6, 0.7]), np.zeros(1))
    boxes = view_objects(view, white).boxes
    bright = Image.fromarray(
        view_pixels(view._replace(colour=None), picture, 128)[..., 0] > 150
    ).getbbox()
    np.testing.assert_allclose(128 * boxes, np.tile(bright or (0,) * 4, (len(boxes), 1)), atol=1.6)


@given(st.integers(0, 10_000))
def test_a_mosaics_boxes_follow_its_pixels(seed):
    random = np.random.default_rng(seed)
    pixels, objects = np.zeros((5, 64, 64, 3), np.uint8), []
    for n, (x, y) in enumerate(random.integers(0, 40, (5, 2))):
        pixels[n, y : y + 24, x : x + 20] = n + 1
        objects.append(certain(box.as_boxes([x, y, x + 20, y + 24]) / 64, np.array([n])))
    mixed, shown = mosaic(pixels, objects, random)
    assert np.bincount(mixed.ravel()).tolist() == np.bincount(pixels.ravel()).tolist()
    assert any(len(own.classes) for own in shown)
    for picture, (boxes, classes, _) in zip(mixed, shown, strict=True):
        for corners, n in zip(boxes, classes, strict=True):
            assert Image.fromarray(picture[..., 0] == n + 1).getbbox() == tuple(64 * corners)


def test_crowds_are_neither_object_nor_background():
    objects = (
        TrueObject("red", [150, 9, 151, 10]),  # a stray click
        TrueObject("red", [0, 0, 160, 24], crowd=True),
        TrueObject("blue", [0, 0, 40, 24]),
    )
    spec = learner_for().network.spec
    image = labelled(replace(samples(1)[0], truth=Truth(objects)), spec)
    targets = encode([image.objects], 4)
    assert targets.classes.view(4, 4).tolist() == [
        [2, IGNORED, IGNORED, IGNORED],
        *[[EMPTY] * 4] * 3,
    ]
    grid = torch.zeros(1, 4, 4, spec.depth, requires_grad=True)
    sum(tuned_loss(grid, targets, spec).values()).backward()
    assert torch.equal(grid.grad.flatten(1, 2).any(2), targets.classes != IGNORED)


@pytest.mark.parametrize("certainty", [0.2, 0.9])
def test_a_teachers_box_is_learnt_as_far_as_it_is_certain(certainty):
    spec = replace(learner_for().network.spec, grid=1)
    taught = Objects(
        box.as_boxes([0.375, 0.375, 0.625, 0.625]), np.array([1]), np.array([certainty])
    )
    grid = torch.zeros(1, 1, 1, spec.depth)  # which predicts that very box
    grid[..., 4] = torch.logit(torch.tensor(certainty))
    sum(tuned_loss(grid.requires_grad_(), encode([taught], 1), spec).values()).backward()
    assert grid.grad[..., 4].abs() < 1e-6


def test_a_doubtful_box_takes_no_cell_from_a_likely_one():
    boxes = box.as_boxes([[0.1, 0.1, 0.9, 0.9], [0.4, 0.4, 0.6, 0.6]])
    for certainty, winner in ((0.3, 0), (0.7, 1)):
        objects = Objects(boxes, np.arange(2), np.array([0.9, certainty]))
        assert encode([objects], 1).classes.item() == winner


def test_rare_classes_come_more_often_in_a_balanced_epoch():
    classes = [np.array([0])] * 160 + [np.array([0, 1])] * 40 + [np.array([], int)] * 10
    orders = [balanced_order(classes, np.random.default_rng(seed)) for seed in range(50)]
    assert {len(order) for order in orders} == {210}
    counts = np.bincount(np.concatenate(orders))
    assert counts[160:200].mean() / counts[:160].mean() == pytest.approx(5**0.5, rel=0.05)
    assert counts.min() > 30


def test_a_mosaic_of_cached_features_keeps_each_cell_with_its_target(tmp_path):
    spec = learner_for().network.spec
    cache = FeatureCache(tmp_path.name, spec, RECIPES["tuned"])
    cache.make_room(0, 1 << 40)

    def trunk(pixels):
        return [pixels[:, 16::32, 16::32].transpose(0, 3, 1, 2).astype(np.float32)]

    images = cache.fill(samples(5), 1, trunk, 1, lambda: None)
    pieces = quarters(spec.grid, np.random.default_rng(0)).tolist()

    def cells(batch):
        columns = batch.inputs.flatten(2).transpose(1, 2), *map(torch.atleast_3d, batch.targets)
        return torch.cat(columns, 2)

    plain, mixed = (cells(cache.batch(images, [0] * 5, torch.float32, p)) for p in ((), pieces))
    assert not torch.equal(plain, mixed)
    for cell in range(spec.grid**2):
        assert sorted(plain[:, cell].tolist()) == sorted(mixed[:, cell].tolist())


@pytest.mark.parametrize("recipe", ["tuned", "paper"])
@pytest.mark.parametrize("architecture", ["detr", "yolov1-tiny", "test_resnet", "test_vit"])
@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_each_recipe_lowers_its_loss_on_each_architecture(recipe, architecture, device):
    learner = learner_for(
        recipe, device=device, architecture=architecture, input_size=64, rate=3e-4, steps=4
    )
    batch = batch_of(samples(4), learner.network.spec, recipe)
    losses = [sum(learner.train_epoch(epoch, [batch] * 4).values()) for epoch in range(6)]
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
    restore_checkpoint(str(tmp_path / "c"), second, restored := Standing())
    assert restored.history == standing.history and restored.best_epoch == 0
    first.train_epoch(2, [batch]), second.train_epoch(2, [batch])
    torch.testing.assert_close(second.learnt_state(), first.learnt_state(), atol=0, rtol=0)
    torch.testing.assert_close(second.average, first.average, atol=0, rtol=0)
    torch.testing.assert_close(restored.best, standing.best)


def test_a_shifted_copy_keeps_its_boxes_on_its_objects():
    picture = Image.new("RGB", (400, 300))
    picture.paste("white", (50, 40, 120, 70))
    truth = Truth((TrueObject("red", [50, 40, 120, 70]),), size=picture.size)
    copies = [shifted(Sample("", "", "", encoded(picture), truth), seed) for seed in range(4)]
    assert len({copy.hash for copy in copies}) == 4
    for copy in copies:
        white = Image.fromarray(copy.picture.pixels()[..., 0] > 200).getbbox()
        assert labelled(copy, learner_for().network.spec).truth.boxes.tolist() == [list(white)]


def test_a_loss_in_int8_is_measured_again_on_copies_and_a_real_one_stays(monkeypatch):
    network, made = colour_network(), []
    monkeypatch.setattr(accuracy, "shifted", lambda *a: made.append(a) or shifted(*a))
    ranges = accuracy.calibrate(detector(network), samples(4))
    for calibration, is_safe in ((ranges, True), ({"head.0": [0, 1e-6]}, False)):
        card = ModelCard(name="a", calibration=calibration)
        card = accuracy.with_accuracy(card, network, lambda: samples(4), 1)
        assert (card.int8_is_safe, card.validation_images) == (is_safe, 4)
        assert len({(s.hash, seed) for s, seed in made}) == (0 if is_safe else 32)


def test_divergence_stops_training():
    learner = learner_for("paper", rate=1e38)
    with pytest.raises(LookonceError, match="diverged"):
        learner.train_epoch(1, [batch_of(samples(2), learner.network.spec, "paper")] * 3)


@pytest.mark.parametrize(("recipe", "learnt"), [("tuned", {0, 2}), ("paper", {0})])
def test_the_paper_gives_no_cell_to_a_difficult_object(recipe, learnt):
    objects = TrueObject("red", [30, 10, 130, 90]), TrueObject("blue", [70, 40, 90, 60], True)
    sample = replace(samples(1)[0], truth=Truth(objects))
    _, targets = batch_of([sample], learner_for().network.spec, recipe)
    assert set(targets.classes.flatten().tolist()) - {-1} == learnt


def test_fine_tuning_keeps_every_class_and_its_answers(model):
    network = extended_network(open_model_file(model), "paper", ("BLUE", "yellow"))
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


@pytest.mark.slow
def test_the_papers_full_network_learns(data):
    photos, classes = real_photos(data / "voc/train", 2)
    learner = learner_for("paper", classes, 0.005 / 32, architecture="yolov1", input_size=448)
    batch = batch_of(photos, learner.network.spec, "paper")
    losses = [sum(learner.train_epoch(epoch, [batch]).values()) for epoch in range(8)]
    print(losses)
    assert losses[-1] < 0.8 * losses[0]
