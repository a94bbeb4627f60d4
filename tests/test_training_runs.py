"""Whole training runs, in this process: what they choose, read, keep and resume."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import pipeline
from pipeline.core.digest import content_hash
from pipeline.core.errors import UsageError
from pipeline.storage.cache import cache_folder
from pipeline.training import dataset as datasets
from pipeline.training.choices import choose_settings
from pipeline.training.dataset import Dataset, Record
from pipeline.training.initial import extended_network
from pipeline.training.retention import retention_loss
from pipeline.training.settings import TrainSettings
from pipeline.training.standing import START, Standing
from pipeline.training.stream import epoch_draws
from pipeline.yolov1.assignment import EMPTY, IGNORED
from pipeline.yolov1.files import open_model_file
from pipeline.yolov1.grid import encode
from tests.support.models import certain, colour_network
from tests.support.results import table
from tests.support.scenes import encoded, labelled_files, put, scene, shard, voc_xml
from tests.support.training import (
    SMALL,
    Listener,
    batch_of,
    learner_for,
    surveyed,
    train_in_process,
)


@pytest.fixture(autouse=True)
def _without_ray(monkeypatch):
    train_in_process(monkeypatch)


def images_of(size, objects=2, side=1000):
    return Dataset(
        [], None, [Record(0, "", "", "", "", None, {"a": [size] * objects}, side, False)] * 500
    )


@pytest.mark.parametrize(
    ("images", "asked", "for_speed", "chosen"),
    [
        (images_of(0.3), {}, False, (448, 32, "plain")),
        (images_of(0.3, objects=9), {}, False, (448, 16, "pyramid")),
        (images_of(0.05), {}, False, (768, 16, "pyramid")),
        (images_of(0.05, side=500), {}, False, (512, 16, "pyramid")),
        (images_of(0.3), {}, True, (256, 16, "pyramid")),
        (images_of(0.11), {}, True, (448, 32, "plain")),
        (images_of(0.05), {"input_size": 512, "stride": 32}, False, (512, 32, "plain")),
        (images_of(0.05), {"recipe": "paper"}, False, (None, 16, None)),
    ],
)
def test_the_network_suits_the_objects(images, asked, for_speed, chosen):
    settings = choose_settings(TrainSettings(**asked), images, None, for_speed=for_speed)
    assert (settings.input_size, settings.stride, settings.head) == chosen


def test_several_heads_are_for_accuracy_on_a_frozen_trunk(model):
    def ensemble(parent=None, on_gpu=False, for_speed=False, **asked):
        return choose_settings(
            TrainSettings(**asked), images_of(0.3), parent, on_gpu=on_gpu, for_speed=for_speed
        ).ensemble

    assert (ensemble(), ensemble(on_gpu=True, unfreeze=0), ensemble(ensemble=1)) == (3, 3, 1)
    assert not any([ensemble(on_gpu=True), ensemble(for_speed=True), ensemble(recipe="paper")])
    assert not ensemble(open_model_file(model), recipe="tuned")
    with pytest.raises(UsageError, match="one head"):
        TrainSettings(architecture="yolov1", ensemble=2)


def test_an_ensembles_heads_learn_apart_and_answer_together(tmp_path):
    learner = learner_for(ensemble=2)
    heads, features = learner.network.head, torch.randn(3, 96, 4, 4)
    torch.testing.assert_close(heads(features), (heads[0](features) + heads[1](features)) / 2)

    def gradient_of_the_first():
        torch.manual_seed(0)
        learner.network.train()
        learner.step(batch, done=1)  # at a rate of 0
        gradient = learner.network.output_layers()[0].weight.grad
        return gradient / gradient.norm()

    samples = list(surveyed(put(tmp_path, labelled_files(range(4))))[0].samples())
    batch = batch_of(samples, learner.network.spec, "tuned")
    before = gradient_of_the_first()
    learner.network.output_layers()[1].bias.data += 3
    torch.testing.assert_close(gradient_of_the_first(), before)


def test_fine_tuning_an_ensemble_keeps_every_head_and_its_calibration(tmp_path):
    images = put(tmp_path / "in", labelled_files(range(6)))
    start = pipeline.train(images, tmp_path / "start", ensemble=2, epochs=1, **SMALL).model
    assert {name[:6] for name in start.card.calibration} == {"trunk.", "head.0", "head.1"}

    before, after = pipeline.load_model(start), extended_network(start, "tuned", ("pink",))
    pixels = torch.rand(1, 3, 128, 128)
    torch.testing.assert_close(after(pixels)[..., :-1], before(pixels))
    tuned = pipeline.train(images, tmp_path / "tuned", from_model=start, epochs=1).model
    assert tuned.spec.ensemble == 2 and tuned.card.calibration == start.card.calibration


def test_only_a_gpu_trains_the_trunk_unasked(model):
    def unfreeze(on_gpu=True, parent=None, **asked):
        return choose_settings(
            TrainSettings(**asked), images_of(0.3), parent, on_gpu=on_gpu
        ).unfreeze

    assert unfreeze() == 4 and unfreeze(unfreeze=0) == 0
    assert not any([unfreeze(False), unfreeze(head_only=True), unfreeze(recipe="paper")])
    assert not unfreeze(parent=open_model_file(model), recipe="tuned")


def test_the_seed_alone_fixes_the_streamed_order(tmp_path):
    images, _ = surveyed(put(tmp_path, {"a.tar": shard(range(30))}))

    def order(*seed):
        return [s.key for draw in epoch_draws(images, 4, 7, seed, False) for s in draw.samples]

    assert order(0, 0) == order(0, 0) and len(set(order(0, 0))) == 28
    assert order(0, 1) != order(0, 0) != order(1, 0)


def test_a_streamed_run_reads_its_shard_once_an_epoch(tmp_path, monkeypatch):
    put(tmp_path / "in", {"a.tar": shard(range(12))})
    reads, read_samples = [], datasets.read_samples
    for module in ("dataset", "survey"):
        monkeypatch.setattr(
            f"pipeline.training.{module}.read_samples",
            lambda *a, **k: reads.append(a) or read_samples(*a, **k),
        )
    pipeline.train(tmp_path / "in", tmp_path / "out", epochs=9, **SMALL)
    # Besides: once to check the images, once for validation, and three times for int8.
    assert len(reads) == 9 + 5


def test_tiles_keep_the_part_of_each_object_that_they_show(tmp_path):
    picture = Image.new("RGB", (160, 96))
    picture.paste("white", (50, 20, 120, 40))
    files = {"a.png": encoded(picture), "a.xml": voc_xml([("red", [50, 20, 120, 40])])}
    images = surveyed(put(tmp_path, files), tile=64)[0].with_tiles(64)
    samples = list(images.samples())
    assert len(samples) == 1 + 6
    assert [content_hash(s.data) for s in samples] == [r.hash for r in images.records]
    for sample in samples:
        white = Image.fromarray(sample.picture.pixels()[..., 0] > 128).getbbox()
        assert sample.truth.boxes.tolist() == ([list(white)] if white else [])


def test_a_model_remembers_its_tiles(tmp_path):
    images = put(tmp_path / "in", labelled_files(range(6)))
    trained = pipeline.train(images, tmp_path / "out", tile=64, epochs=1, **SMALL).model
    assert (
        trained.card.tile == 64 and len(trained.trained_on()) == 6 - trained.card.validation_images
    )


def test_a_run_counts_skipped_files_once_and_says_what_it_leaves(model, tmp_path):
    files = {f"train/{name}": data for name, data in labelled_files(range(8)).items()}
    files |= {f"val/{name}": data for name, data in labelled_files(range(8, 10)).items()}
    images, dest = put(tmp_path / "in", files | {"notes.pdf": b"%PDF"}), tmp_path / "out"
    options = {"split": "train", "val_split": "val", "from_model": model, "epochs": 1}
    result = pipeline.train(images, dest, progress=(listener := Listener()), **options)
    assert result.remarks == {"a .pdf file was skipped": 1}
    assert f"MB of features stay in {cache_folder('features')}" in listener.said

    (dest / "model.safetensors").unlink()
    with pytest.raises(UsageError, match="has not finished"):
        pipeline.load_detector(dest)


def test_a_student_is_more_cautious_the_emptier_its_sample(in_process, model, tmp_path):
    def confidence(blanks):
        files = {f"{n}.png": scene(n).png() for n in range(20)}
        files |= {f"b{n}.png": encoded(Image.new("RGB", (64, 64 + n))) for n in range(blanks)}
        options = SMALL | {"teacher": model, "epochs": 1, "learning_rate": 1e-9}
        images = put(tmp_path / f"in-{blanks}", files)
        student = pipeline.train(images, tmp_path / str(blanks), **options).model
        return pipeline.load_model(student).output_layers()[0].bias[4].item()

    assert confidence(0) - confidence(80) == pytest.approx(np.log(8), abs=1e-4)


def test_boxes_that_cannot_be_learnt_do_not_make_a_model(tmp_path):
    files = {f"{n}.png": scene(n).png() for n in range(4)}
    files |= {f"{n}.xml": voc_xml([("red", [9, 9, 10, 10])]) for n in range(4)}
    with pytest.raises(UsageError, match="usable box"):
        pipeline.train(put(tmp_path / "in", files), tmp_path / "out", **SMALL)
    assert not (tmp_path / "out/model.safetensors").exists()


@pytest.mark.parametrize(
    ("chooses", "start", "scores", "kept", "over"),
    [
        (True, None, [0.5, 0.7, 0.6], 1, False),
        (False, None, [0.5, 0.7, 0.6], 2, False),
        (False, 0.65, [0.5, 0.7, 0.6], START, False),
        (False, 0.65, [0.66], START, False),
        (False, 0.65, [0.7], 0, False),
        (True, 0.65, [0.5, 0.7, 0.6], 1, False),
        (True, 0.65, [0.6] * 5, START, True),
        (True, 0.65, [0.7] + [0.6] * 5, 0, True),
        (False, 0.65, [0.6] * 5, START, False),
    ],
)
def test_which_epoch_is_kept_and_when_fine_tuning_stops(chooses, start, scores, kept, over):
    standing = Standing(chooses, [{"map": score} for score in scores], start)
    assert (standing.kept_epoch, standing.is_over(epochs=12)) == (kept, over)


def test_fine_tuning_that_does_harm_returns_the_starting_model(model, tmp_path):
    listener = Listener()
    trained = pipeline.train(
        put(tmp_path / "in", labelled_files(range(12))),
        tmp_path / "out",
        from_model=model,
        recipe="paper",
        learning_rate=0.5,
        epochs=3,
        progress=listener,
    ).model
    assert table(tmp_path / "out", "ap").groupby("epoch").ap.mean().iloc[-1] < 0.9
    assert trained.card.accuracy["fp32"] == 1 and "kept unchanged" in listener.said
    torch.testing.assert_close(
        pipeline.load_model(trained).state_dict(), colour_network().state_dict()
    )


def test_unshown_classes_are_held_where_the_starting_model_saw_them():
    spec = replace(colour_network().spec, activation="logistic", grid=2)
    start = torch.zeros(1, 2, 2, spec.depth)
    start[0, :, :, 4] = torch.tensor([[3, 3], [3, -9]])
    start[0, :, :, 5:] = 20 * torch.eye(3)[torch.tensor([[0, 0], [1, 0]])]
    targets = encode([certain(np.array([[0, 0, 0.5, 0.5]]), np.array([1]))], 2)

    def pull(grid):
        loss, rest = retention_loss(grid.requires_grad_(), start, targets, spec, unshown=(0,))
        assert rest.classes.tolist() == [[1, IGNORED, EMPTY, EMPTY]]
        return torch.autograd.grad(loss, grid)[0][0, 0, 1, 4:]

    assert pull(start.clone()).abs().max() < 1e-5
    confidence, first_class, *_ = pull(torch.zeros_like(start))
    assert confidence < 0 and first_class < 0


INTERRUPTED = """
    import contextlib, sys, torch, pipeline
    from pipeline.core.progress import Progress
    from pipeline.distributed import cluster, datasets, pools, training
    from pipeline.training.worker import run_worker

    class Interrupting(Progress):
        def say(self, message):
            if message.startswith("Epoch 2/"):
                sys.exit()

    cluster.connected, datasets.map_on_cluster = contextlib.nullcontext, map
    cpu = torch.device("cpu")
    pools.measure_capacity = lambda: pools.Capacity([1], 0, 0, False)
    training.train_on_cluster = lambda plan, _, say: run_worker(plan, cpu, 1, None, say)
    pipeline.train(*sys.argv[1:], input_size=64, epochs=3, progress=Interrupting())
"""


@pytest.mark.slow
def test_a_training_begun_by_the_first_release_resumes(released, tmp_path):
    released(INTERRUPTED, put(tmp_path / "in", labelled_files(range(12))), tmp_path / "out")
    listener = Listener()
    trained = pipeline.train(
        tmp_path / "in", tmp_path / "out", input_size=64, epochs=3, progress=listener
    ).model
    assert "Resuming after epoch 1" in listener.said and "plain head" in listener.said
    assert trained.spec.grid == 4 and set(table(tmp_path / "out", "losses").epoch) == {1, 2, 3}
