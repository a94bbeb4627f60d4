"""Imported models against Darknet itself."""

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image

import pipeline
from pipeline.core import boxes as box
from pipeline.core.errors import UsageError
from pipeline.core.helper import Helper
from pipeline.core.pictures import EncodedPicture, network_input
from pipeline.detectors.batched import BatchedDetector
from pipeline.detectors.catalogue import open_model
from pipeline.detectors.graph import as_network_input, detector
from pipeline.detectors.processing import processing_of
from pipeline.workflows.models import import_darknet
from pipeline.yolov1.darknet_cfg import parse_cfg
from pipeline.yolov1.darknet_layers import paper_layers, tiny_layers
from pipeline.yolov1.darknet_weights import darknet_order
from pipeline.yolov1.grid import encode
from pipeline.yolov1.losses import paper_loss
from pipeline.yolov1.spec import ModelSpec
from pipeline.yolov1.weights import empty_network
from tests.conftest import require
from tests.support import darknet
from tests.support.boxes import from_cxcywh
from tests.support.models import certain
from tests.support.results import table
from tests.support.scenes import encoded, put, scene, voc_xml

PHOTO = skimage.data.chelsea()
PNG = encoded(Image.fromarray(PHOTO))


def imported(folder, cfg, header="narrow", **options):
    put(folder, {"n.cfg": cfg, "n.weights": darknet.seeded_weights(parse_cfg(cfg, ""), header)})
    return import_darknet(
        folder / "n.cfg", folder / "n.weights", folder / "n.safetensors", **options
    )


def ask_darknet(function, *arguments):
    require(darknet.LIBRARY.exists(), "Debian's darknet package is not installed")
    with Helper() as helper:
        return helper.call(f"{darknet.__name__}:{function}", *arguments)


@pytest.mark.parametrize(
    ("name", "header"),
    [
        *(("small", header) for header in darknet.HEADERS),
        ("yolov1-tiny", "narrow"),
        pytest.param("yolov1", "wide", marks=pytest.mark.slow),
    ],
)
def test_raw_outputs_and_boxes_equal_darknets(name, header, tmp_path):
    require(darknet.LIBRARY.exists(), "Debian's darknet package is not installed")
    cfg = (
        darknet.small_cfg() if name == "small" else (darknet.SHARE / f"cfg/{name}.cfg").read_bytes()
    )
    model = imported(tmp_path, cfg, header)
    spec, files = model.spec, (tmp_path / "n.cfg", tmp_path / "n.weights")
    raw, rows = ask_darknet(
        "predict", *files, PHOTO, spec.input_size, spec.grid**2 * spec.depth, 20, 0.2
    )

    pixels, geometry = network_input(EncodedPicture(PNG), spec.input_size, spec.resize)
    with torch.no_grad():
        grid = pipeline.load_model(model.path)(as_network_input(torch.from_numpy(pixels[None])))
    np.testing.assert_allclose(grid.flatten(), raw[darknet_order(spec)], atol=1e-4, rtol=0)

    model.pin()
    [(_, ours)] = open_model(model).open("cpu", "fp32", 1).predict([EncodedPicture(PNG)], 0.2)
    rows = rows[np.argsort(-rows[:, 1])]
    assert len(rows) > 10 and ours.classes.tolist() == rows[:, 0].tolist()
    theirs = from_cxcywh(rows[:, 2:]).clip(0, 1) * box.extent(geometry.width, geometry.height)
    np.testing.assert_allclose(ours.boxes, theirs, atol=0.01)


def test_the_loss_has_darknets_gradient(tmp_path):
    network = pipeline.load_model(imported(tmp_path, darknet.small_cfg(batch_norm=0)).path)
    image = np.random.default_rng(0).random((1, 3, 52, 52), np.float32)
    cxcywh = np.array([[0.2, 0.5, 0.3, 0.4], [0.7, 0.8, 0.5, 0.3], [0.99, 0.01, 0.01, 0.01]])
    labels, truth = np.array([3, 19, 0]), np.zeros((3, 3, 25), np.float32)
    for (x, y, width, height), label in zip(cxcywh, labels, strict=True):
        cell = truth[int(3 * y), int(3 * x)]
        cell[[0, 1 + label]], cell[21:] = 1, (3 * x % 1, 3 * y % 1, width, height)
    files = tmp_path / "n.cfg", tmp_path / "n.weights"
    ask_darknet("train_one_step", *files, image, truth, tmp_path / "after.weights")
    after = pipeline.load_model(
        import_darknet(files[0], tmp_path / "after.weights", tmp_path / "a").path
    )

    targets = encode([certain(from_cxcywh(cxcywh), labels)], 3)
    sum(paper_loss(network(torch.from_numpy(image)), targets, network.spec).values()).backward()
    for ours, stepped in zip(network.parameters(), after.parameters(), strict=True):
        assert ours.grad.abs().max() > 1e-3
        # Darknet's gradient is that of half the paper's loss.
        torch.testing.assert_close(ours - stepped, ours.grad / 2, atol=1e-5, rtol=1e-4)


def test_the_named_networks_have_the_published_sizes():
    def network(layers):
        architecture = {"kind": "darknet", "layers": layers(1470)}
        return empty_network(
            ModelSpec(
                architecture=architecture, classes=("x",) * 20, input_size=448, grid=7, boxes=2
            )
        )

    paper, tiny = network(paper_layers), network(tiny_layers)
    assert sum(p.numel() for p in paper.parameters()) == 271_703_550
    assert sum(isinstance(m, torch.nn.Conv2d) for m in paper.modules()) == 24
    assert paper(torch.empty(1, 3, 448, 448, device="meta")).shape == (1, 7, 7, 30)
    assert sum(t.numel() for t in tiny.state_dict().values() if t.ndim) == 27_099_950


@pytest.mark.parametrize("change", [-4, 4])
def test_a_file_of_the_wrong_length_is_refused_with_both_sizes(change, tmp_path):
    whole = darknet.seeded_weights(parse_cfg(darknet.small_cfg(), ""))
    put(tmp_path, {"c": darknet.small_cfg(), "w": (whole + bytes(4))[: len(whole) + change]})
    with pytest.raises(
        UsageError, match=f"has {len(whole) + change:,} bytes.*needs {len(whole):,}"
    ):
        import_darknet(tmp_path / "c", tmp_path / "w", tmp_path / "model")


def test_cfg_files_as_windows_saves_them_and_of_later_yolos():
    clean = darknet.small_cfg()
    assert parse_cfg(
        b"\xef\xbb\xbf" + clean.replace(b"\n", b" \r\n").replace(b"=", b" = "), ""
    ) == parse_cfg(clean, "")
    with pytest.raises(UsageError, match="YOLOv1"):
        parse_cfg(clean.replace(b"[detection]", b"[region]"), "v2.cfg")


def test_imported_models_run_on_every_engine(detect, tmp_path):
    photo = Image.fromarray(PHOTO)
    views = {f"{n}.jpg": encoded(photo.rotate(9 * n), "JPEG") for n in range(36)}
    views |= {f"{n}.xml": voc_xml([("cat", scene(n).objects[0][1])], photo.size) for n in range(36)}
    model = imported(tmp_path, darknet.small_cfg(), calibrate=put(tmp_path / "in", views))
    assert model.card.validation_images == 4  # those that did not calibrate it

    best = {}
    for precision in ("fp32", "bf16", "int8"):
        detect(tmp_path / "in/0.jpg", tmp_path / precision, model=model.path, precision=precision)
        best[precision] = table(tmp_path / precision, "detections").score.max()
    graph = detector(pipeline.load_model(model.path))
    batched = BatchedDetector(processing_of(model.spec), graph, 1, batch_size=2)
    best["batched"] = next(
        batched.predict([EncodedPicture(views["0.jpg"])], 0.2)
    ).detections.scores.max()
    assert list(best.values()) == pytest.approx([best["fp32"]] * 4, abs=0.02)
