"""Boxes, the grid, NMS, the losses and the model file."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

import pipeline
from pipeline.core import boxes as box
from pipeline.core.errors import LookonceError, UsageError
from pipeline.core.pictures import Geometry
from pipeline.detectors.catalogue import open_model
from pipeline.detectors.processing import Stretched
from pipeline.detectors.yolov1 import YoloV1Model
from pipeline.yolov1 import trunk
from pipeline.yolov1.files import BUNDLED, FORMAT_VERSION, open_model_file
from pipeline.yolov1.grid import cell_corners, decode, encode
from pipeline.yolov1.losses import paper_loss, tuned_loss
from pipeline.yolov1.nms import batch_survivors, survivors
from pipeline.yolov1.spec import ModelCard, ModelSpec
from pipeline.yolov1.weights import save_network
from tests.support.boxes import from_cxcywh, from_xywh
from tests.support.models import certain, colour_network
from tests.support.scenes import put

seeds = st.integers(0, 10_000)


def spec_of(grid, boxes, classes, activation="linear"):
    names = tuple(map(str, range(classes)))
    return ModelSpec(
        architecture={}, classes=names, input_size=64, grid=grid, boxes=boxes, activation=activation
    )


def some_boxes(random, *shape):
    return np.sort(random.random((*shape, 2, 2)), axis=-2).reshape(*shape, 4)


@given(seeds)
def test_box_forms_round_trip_and_iou_equals_torchvisions(seed):
    a, b = some_boxes(np.random.default_rng(seed), 2, 6)
    for there, back in (
        (box.to_voc, box.from_voc),
        (box.to_xywh, from_xywh),
        (box.to_cxcywh, from_cxcywh),
    ):
        np.testing.assert_allclose(back(there(a)), a, atol=1e-12)
    np.testing.assert_allclose(
        box.iou(a[:, None], b), torchvision.ops.box_iou(*map(torch.tensor, (a, b)))
    )


@given(seeds, st.integers(1, 9), st.integers(1, 3), st.integers(1, 5), st.sampled_from([0, 1.5]))
def test_a_grid_that_holds_its_targets_decodes_to_them_at_no_loss(
    seed, side, boxes, classes, radius
):
    random, spec = np.random.default_rng(seed), spec_of(side, boxes, classes)
    truth, labels = some_boxes(random, 3), random.integers(classes, size=3)
    targets = encode([certain(truth, labels)], side, radius)
    occupied, wanted = (
        targets.classes[0] >= 0,
        torch.tensor(box.to_cxcywh(targets.boxes[0].numpy())),
    )
    grid = torch.zeros(side * side, spec.depth)
    grid[:, :2] = wanted[:, :2] * side - cell_corners(side, grid.device)[:, 0]
    grid[:, 2:4], grid[:, 4] = wanted[:, 2:].sqrt(), occupied
    grid[occupied, 5 * boxes + targets.classes[0, occupied]] = 1
    grid = grid.view(1, side, side, -1)

    decoded, scores = decode(grid, spec)
    found, found_labels = torch.where(scores[0] > 0.5)
    overlap = box.iou(decoded[0, found].numpy()[:, None], truth)
    assert len(found) and (overlap.max(1) > 0.99).all()
    assert found_labels.tolist() == labels[overlap.argmax(1)].tolist()
    assert sum(paper_loss(grid, targets, spec).values()) < 1e-3


def test_a_centre_on_the_far_edge_stays_in_the_grid_and_the_smaller_object_wins_a_cell():
    boxes = box.as_boxes([[0.9, 0.9, 1.1, 1.1], [0, 0, 0.4, 0.4], [0.1, 0.1, 0.3, 0.3]])
    assert encode([certain(boxes, np.arange(3))], 2).classes.tolist() == [[2, -1, -1, 0]]


@given(seeds)
def test_nms_equals_torchvisions(seed):
    random = np.random.default_rng(seed)
    boxes, scores = some_boxes(random, 3, 30), random.integers(0, 20, (3, 30, 4)) / 20
    batched = batch_survivors(torch.tensor(boxes), torch.tensor(scores), 0.3, 0.3)
    one_by_one = set()
    for image in range(3):
        cells, labels = np.nonzero(scores[image] >= 0.3)
        kept = survivors(boxes[image, cells], scores[image, cells, labels], labels, 0.3)
        one_by_one |= {(image, cells[n], labels[n]) for n in kept}
    expected = {
        (image, kept, label)
        for image, label in np.ndindex(3, 4)
        for kept in torchvision.ops.nms(
            torch.tensor(boxes[image]), torch.tensor(scores[image, :, label]), 0.3
        ).tolist()
        if scores[image, kept, label] >= 0.3
    }
    assert set(map(tuple, torch.stack(batched, 1).tolist())) == one_by_one == expected


@given(seeds)
def test_voting_averages_a_box_with_its_strong_neighbours_on_either_runner(seed):
    random = np.random.default_rng(seed)
    boxes, scores = some_boxes(random, 2, 30).clip(0, 1), random.random((2, 30, 3)) ** 6
    geometry, voting = Geometry(1, 1), Stretched(64, voting_iou=0.3)
    batch = voting.finish_batch([torch.tensor(boxes), torch.tensor(scores)], [geometry] * 2, 0.001)
    for own_boxes, own_scores, batched in zip(boxes, scores, batch, strict=True):
        plain, found = (
            p.finish([own_boxes, own_scores], geometry, 0.001) for p in (Stretched(64), voting)
        )
        np.testing.assert_allclose(batched.boxes, found.boxes, atol=1e-6)
        for before, after, score, label in zip(
            plain.boxes, found.boxes, plain.scores, plain.classes, strict=True
        ):
            theirs = own_scores[:, label]
            votes = (box.iou(own_boxes, before) > 0.3) & ((theirs >= 0.02) | (theirs == score))
            mean = np.average(own_boxes, 0, votes * theirs**2)
            np.testing.assert_allclose(after, mean, atol=1e-5)


def test_the_papers_loss_term_by_term():
    # The second box is the truth at half its width, for an IoU of 0.5. The first is far off.
    grid = torch.tensor([0.1, 0.1, 0.1, 0.1, 0.2, 0.55, 0.5, 0.18**0.5, 0.6, 0.9, 0.3, 0.8])
    targets = encode([certain(from_cxcywh(box.as_boxes([0.5, 0.5, 0.36, 0.36])), np.array([1]))], 1)
    terms = paper_loss(grid.view(1, 1, 1, -1), targets, spec_of(1, 2, 2))
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(
        {
            "centre": 5 * 0.05**2,
            "size": 5 * (0.6 - 0.18**0.5) ** 2,
            "object": (0.9 - 0.5) ** 2,
            "no_object": 0.5 * 0.2**2,
            "class": 0.3**2 + 0.2**2,
        },
        rel=1e-4,
    )


@given(seeds, st.sampled_from([0, 1, 1e4, 1e30]), st.integers(0, 3), st.booleans())
def test_losses_are_finite_for_any_prediction(seed, scale, objects, is_paper):
    random, spec = (
        np.random.default_rng(seed),
        spec_of(3, 2, 2, "linear" if is_paper else "logistic"),
    )
    grid = torch.tensor(
        scale * random.normal(size=(1, 3, 3, 12)), dtype=torch.float32, requires_grad=True
    )
    targets = encode([certain(some_boxes(random, objects), np.zeros(objects, int))], 3)
    loss = sum((paper_loss if is_paper else tuned_loss)(grid, targets, spec).values())
    loss.backward()
    assert loss.isfinite() and grid.grad.isfinite().all()


def test_a_model_file_round_trips(place):
    network = colour_network((1, 0.5, 2))
    save_network(
        f"{place}/model.safetensors", network, ModelCard(name="my model"), ["00" * 7 + "ff"]
    )
    images = torch.rand(2, 3, 64, 64)
    assert torch.equal(pipeline.load_model(place)(images), network(images))
    assert open_model_file(place).id.startswith("my-model-")
    assert open_model_file(place).trained_on() == {"00000000000000ff"}


def test_a_models_id_follows_its_weights_and_not_its_calibration(model, worse_model, tmp_path):
    save_network(str(tmp_path / "plain"), colour_network(), ModelCard(name="colours"))
    assert (
        open_model_file(tmp_path / "plain").id
        == open_model_file(model).id
        != open_model_file(worse_model).id
    )


def test_wrong_model_files_are_refused(model, tmp_path):
    whole = model.read_bytes()
    torch.save({}, tmp_path / "pickle")
    later = whole.replace(b'format_version\\": %d' % FORMAT_VERSION, b'format_version\\": 9')
    put(tmp_path, {"cut": whole[:-9], "flipped": whole[:-1] + b"\x07", "later": later})
    causes = {
        "pickle": "not a lookonce",
        "cut": "cut short",
        "flipped": "checksum",
        "later": "Upgrade",
    }
    for name, cause in (causes | {"absent": "no model at"}).items():
        with pytest.raises(UsageError, match=cause):
            open_model(tmp_path / name)


def test_weights_that_are_not_finite_are_never_saved(tmp_path):
    with pytest.raises(UsageError, match="not finite"):
        save_network(str(tmp_path / "m"), colour_network((1, 1, float("nan"))), ModelCard(name="m"))
    assert not (tmp_path / "m").exists()


@pytest.mark.parametrize(
    ("accuracy", "expected"),
    [({"fp32": 0.7, "int8": 0.696}, "int8"), ({"fp32": 0.7, "int8": 0.694}, "fp32"), ({}, "fp32")],
)
def test_auto_picks_int8_only_when_it_was_measured_to_be_safe(accuracy, expected, model):
    file = open_model_file(model)
    measured = YoloV1Model(replace(file, card=replace(file.card, accuracy=accuracy)))
    assert measured.choose_precision("cpu", "auto") == expected


def test_a_trunk_with_another_checksum_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOKONCE_CACHE", str(tmp_path / "cache"))
    with pytest.raises(LookonceError, match="SHA-256"):
        trunk.fetch_trunk(put(tmp_path, {"model.safetensors": b"something else"}))
    assert not list((tmp_path / "cache/models").glob("*.safetensors"))


def test_the_default_model_is_a_plain_module_and_the_bundle_fits_a_job_upload():
    network = pipeline.load_model()
    assert not network.training and {p.dtype for p in network.parameters()} == {torch.float32}
    assert network(torch.rand(1, 3, network.input_size, network.input_size)).shape == (
        1,
        14,
        14,
        25,
    )
    assert sum(path.stat().st_size for path in BUNDLED.iterdir()) < 45e6
