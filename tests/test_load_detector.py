"""Detectors in the caller's own process, and the built-in models against their references."""

import io
import subprocess
import sys
import tarfile

import numpy as np
import pandas as pd
import pytest
import skimage.data
import torch
from PIL import Image

import pipeline
from pipeline.core.errors import ImageError, UsageError
from pipeline.core.pictures import DecodedPicture
from pipeline.detectors.batched import BatchedDetector
from pipeline.detectors.coco import CATEGORY_IDS, CLASSES, coco_card
from pipeline.detectors.detr import load_detr
from pipeline.yolov1 import trunk
from pipeline.yolov1.networks import IMAGENET_MEAN, IMAGENET_STD
from tests.support.results import lasting, table
from tests.support.scenes import put, scene, stored_with

BOX = ["x_min", "y_min", "x_max", "y_max"]
#: What the `detect` fixture does, in the first release's terms.
DETECT_IN_PROCESS = """
    import contextlib, sys, pipeline
    from pipeline.distributed import cluster, labelling, pools
    from pipeline.labelling.labeller import Labeller
    from pipeline.model.engines import create_engine

    def label_here(tasks, job, model, pool, precision, progress):
        return map(Labeller(job, create_engine(model, "cpu", precision, 2)).label, tasks)

    cluster.connected, labelling.label_on_cluster = contextlib.nullcontext, label_here
    pools.measure_capacity = lambda: pools.Capacity([2], 0, 0, False)
    pipeline.detect(*sys.argv[1:3], precision=sys.argv[3])
"""


@pytest.fixture(scope="module")
def colours(model):
    return pipeline.load_detector(model)


def test_every_form_of_an_image_gives_the_rows_that_detect_does(colours, detect, tmp_path):
    shown = scene(0)
    sideways = stored_with(6, shown.picture, "PNG")
    path = put(tmp_path / "in", {"a.png": sideways}) / "a.png"
    detect()
    expected = table(tmp_path / "out", "detections")[["label", "score", *BOX]]
    assert sorted(
        zip(expected.label, expected[BOX].round().values.tolist(), strict=True)
    ) == sorted(shown.objects)
    opened = Image.open(io.BytesIO(sideways))
    for image in (path, str(path), sideways, opened, shown.picture, np.array(shown.picture)):
        pd.testing.assert_frame_equal(colours.predict(image), expected)


def test_an_empty_picture_has_the_same_columns(colours):
    empty = colours.predict(np.zeros((9, 9), np.uint8))
    assert empty.empty and empty.dtypes.equals(colours.predict(scene(0).png()).dtypes)


def test_what_is_not_an_image_is_refused_by_name(colours, tmp_path):
    with pytest.raises(ImageError, match=r"notes\.jpg cannot be read"):
        colours.predict(put(tmp_path, {"notes.jpg": b"text"}) / "notes.jpg")
    with pytest.raises(UsageError, match="is not a file"):
        colours.predict(tmp_path)
    for wrong in (np.zeros((9, 9, 3)), np.zeros((3, 9, 9), np.uint8), ["a.jpg"], None):
        with pytest.raises(UsageError, match="uint8"):
            colours.predict(wrong)


def test_int8_loads_neither_ray_nor_torch_and_changes_no_warning_filter(colours, model):
    program = """if True:
        import sys, warnings, numpy, pipeline
        pipeline.load_detector(sys.argv[1], device="cpu").predict(numpy.zeros((9, 9), "uint8"))
        assert not {"ray", "torch"} & sys.modules.keys()
        import torch, torchvision
        before = list(warnings.filters)
        import pipeline.detectors.cuda
        assert warnings.filters == before
    """
    subprocess.run([sys.executable, "-c", program, model], check=True)


def test_coco_finds_a_cat_alone_and_in_a_batch():
    cat = skimage.data.chelsea()
    best = pipeline.load_detector("coco", device="cpu", precision="fp32").predict(cat).iloc[0]
    graph = load_detr().for_batches(torch.device("cpu"), "fp32")
    pictures = [DecodedPicture(Image.fromarray(image)) for image in (cat[::-1], cat)]
    _, (_, found) = BatchedDetector(graph.processing, graph, 1, batch_size=2).predict(pictures, 0.2)
    assert best.label == CLASSES[found.classes[0]] == "cat"
    np.testing.assert_allclose(found.boxes[0], best[BOX].to_numpy(float), atol=0.01)


@pytest.mark.slow
def test_coco_is_the_detr_of_transformers():
    from transformers import DetrForObjectDetection

    theirs = DetrForObjectDetection.from_pretrained(trunk.REPOSITORY, revision=trunk.REVISION)
    pixels = torch.from_numpy(skimage.data.astronaut()[None, :448, :448])
    normalised = (pixels / 255 - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_STD)
    with torch.no_grad():
        boxes, scores = load_detr()(pixels)
        expected = theirs(normalised.permute(0, 3, 1, 2))
    expected.logits[..., -1] -= np.log(theirs.config.eos_coefficient)
    centres, sizes = expected.pred_boxes.split(2, 2)
    corners = torch.cat([centres - sizes / 2, centres + sizes / 2], 2)
    torch.testing.assert_close(boxes, corners, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        scores, expected.logits.softmax(2)[..., CATEGORY_IDS], atol=1e-3, rtol=0
    )
    assert tuple(theirs.config.id2label[n] for n in CATEGORY_IDS) == CLASSES


@pytest.mark.slow
def test_coco_meets_its_targets(detect, data, tmp_path):
    assert coco_card().int8_is_safe
    assert detect(data / "voc/dev", model="coco").mean_ap() >= 0.77
    rounded, exact = (
        detect(data / "coco-val.tar", tmp_path / precision, model="coco", precision=precision)
        for precision in ("int8", "fp32")
    )
    assert rounded.mean_ap("coco") >= exact.mean_ap("coco") - 0.01


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "photos"), [("int8", 100), ("fp32", 10)])
def test_the_first_releases_voc_gives_its_rows(released, detect, data, tmp_path, precision, photos):
    with tarfile.open(data / "voc/dev/dev-000.tar") as shard:
        names = sorted(shard.getnames())[: 2 * photos]
        put(tmp_path / "in", {name: shard.extractfile(name).read() for name in names})
    released(DETECT_IN_PROCESS, tmp_path / "in", tmp_path / "old", precision)
    bundled = released("from pipeline.model.files import BUNDLED; print(BUNDLED)").strip()
    detect(model=f"{bundled}/voc.safetensors", precision=precision)
    for name in ("detections", "matches", "ap"):
        old, new = (lasting(tmp_path / output, name) for output in ("old", "out"))
        assert len(old)
        pd.testing.assert_frame_equal(new, old, check_exact=True)
