"""Exports and corrections: the way from detections back to training."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pycocotools.coco import COCO

import pipeline
from pipeline.core import boxes as box
from pipeline.core.errors import UsageError
from pipeline.core.provenance import original_hash
from pipeline.inputs.finding import find_input
from pipeline.inputs.sources import group_sources
from pipeline.report.page import write_report
from pipeline.storage.parquet import BOX_COLUMNS
from pipeline.training.dataset import Dataset
from pipeline.training.division import hold_out, refuse_overlap
from pipeline.training.survey import survey
from pipeline.workflows.promote import promote
from tests.support.boxes import from_xywh
from tests.support.models import save_colour_model
from tests.support.results import table
from tests.support.scenes import (
    encoded,
    labelled_files,
    put,
    scene,
    shard,
    stored_with,
    tar_bytes,
)
from tests.support.training import train_in_process

FORMATS = ["coco", "yolo", "voc", "label-studio"]


def test_the_review_queue_finds_the_mistakes(dev_output, tmp_path):
    pipeline.export(dev_output, tmp_path, format="label-studio", review=50)
    matches = table(dev_output, "matches")
    shown, right = matches.score >= 0.2, matches.outcome == "correct"
    mistakes = matches[
        (shown & ~right & (matches.outcome != "ignored"))
        | (~shown & right)
        | (matches.outcome == "missed")
    ]
    share = mistakes.image.isin(pd.read_csv(tmp_path / "sources.csv").image).mean()
    print(share / 0.1)
    assert share >= 0.3 and len(list((tmp_path / "images").iterdir())) == 50


@pytest.fixture
def labelled(detect, tmp_path):
    """Equal names, a sideways photo, a rare format, an empty image and an unreadable one."""
    files = {
        "x/a.png": scene(0).png(),
        "y/a.png": scene(1).png(),
        "s.tar": tar_bytes({"=turned é.jpg": stored_with(6, scene(2).picture)}),
        "b.tiff": encoded(scene(3).picture.resize((333, 127)), "TIFF"),
        "empty.png": encoded(Image.new("RGB", (30, 20))),
        "bad.jpg": b"no",
    }
    detect(put(tmp_path / "in", files))
    return tmp_path / "out"


def read_coco(folder):
    coco = COCO(folder / "annotations.json")
    assert min(coco.cats) == min(coco.anns) == min(coco.imgs) == 1
    for image in coco.imgs.values():
        own = coco.imgToAnns[image["id"]]
        boxes = from_xywh(box.as_boxes([a["bbox"] for a in own]))
        yield image["file_name"], [coco.cats[a["category_id"]]["name"] for a in own], boxes


def read_with_supervision(folder):
    from supervision import DetectionDataset

    if (folder / "data.yaml").exists():
        dataset = DetectionDataset.from_yolo(
            *(str(folder / n) for n in ("images", "labels", "data.yaml"))
        )
    else:
        dataset = DetectionDataset.from_pascal_voc(
            str(folder / "images"), str(folder / "Annotations")
        )
    for path, found in dataset.annotations.items():
        yield path.rpartition("/")[2], [dataset.classes[n] for n in found.class_id], found.xyxy


def read_label_studio(folder):
    from label_studio_sdk.label_interface import LabelInterface

    interface = LabelInterface((folder / "config.xml").read_text())
    for task in json.loads((folder / "tasks.json").read_text()):
        [prediction] = task["predictions"]
        assert interface.validate_task(
            {"data": task["data"]}
        ) and not interface.validate_prediction(prediction, return_errors=True)
        name, values = (
            task["data"]["image"].rpartition("/")[2],
            [r["value"] for r in prediction["result"]],
        )
        percent = from_xywh(
            box.as_boxes([[v["x"], v["y"], v["width"], v["height"]] for v in values])
        )
        size = Image.open(folder / "images" / name).size
        yield name, [v["rectanglelabels"][0] for v in values], percent / 100 * box.extent(*size)


@pytest.mark.parametrize("format", FORMATS)
def test_exports_load_in_outside_readers(format, labelled, tmp_path):
    folder = tmp_path / "export"
    pipeline.export(labelled, folder, format=format)
    reader = {"coco": read_coco, "label-studio": read_label_studio}.get(
        format, read_with_supervision
    )
    source = pd.read_csv(folder / "sources.csv").set_index("name").image
    images, detections = table(labelled, "images").set_index("image"), table(labelled, "detections")
    read = list(reader(folder))
    assert len(read) == 5
    for name, labels, boxes in read:
        expected = detections[detections.image == source[name]]
        assert labels == expected.label.tolist()
        np.testing.assert_allclose(boxes, expected[list(BOX_COLUMNS)].values, atol=0.5)
        assert Image.open(folder / "images" / name).size == tuple(
            images.loc[source[name], ["width", "height"]]
        )


@pytest.mark.parametrize("format", FORMATS)
def test_our_own_exports_are_not_truth(format, labelled, detect, tmp_path):
    folder = tmp_path / "export"
    pipeline.export(labelled, folder, format=format)
    with pytest.raises(UsageError, match="own work"):
        detect(output=tmp_path / "named", labels=folder)
    with pytest.raises(UsageError, match="own work"):
        pipeline.evaluate(labelled, tmp_path / "scored", labels=folder)
    pipeline.pack(folder, tmp_path / "packed")
    for found in (folder, tmp_path / "packed"):
        assert detect(found, tmp_path / f"{found.name}-out").mean_ap() is None

    [group] = group_sources(find_input(folder).sources)
    with pytest.raises(UsageError, match="--accept-model-labels"):
        survey((0, group), None, accept_model_labels=False)
    assert len(survey((0, group), None, accept_model_labels=True)[0]) == 5


@pytest.mark.parametrize("images", ["in", "export/images"])
@pytest.mark.parametrize("tool", ["label-studio", "coco"])
def test_corrections_apply_to_the_export_and_to_the_originals(
    tool, images, labelled, detect, tmp_path
):
    pipeline.export(labelled, tmp_path / "export", format=tool)
    if tool == "coco":  # CVAT writes a file of its own
        saved = json.loads((tmp_path / "export/annotations.json").read_text()) | {"info": {}}
    else:
        tasks = json.loads((tmp_path / "export/tasks.json").read_text())
        saved = [
            task | {"annotations": [{"result": task["predictions"][0]["result"]}]} for task in tasks
        ]
    put(tmp_path, {"corrected.json": json.dumps(saved).encode()})
    run = detect(tmp_path / images, tmp_path / "again", labels=tmp_path / "corrected.json")
    assert (run.tally.labelled, run.mean_ap()) == (5, 1)


def test_an_export_leaves_out_changed_images_and_never_overwrites(labelled, tmp_path):
    put(tmp_path / "in", {"x/a.png": scene(9).png()})
    result = pipeline.export(labelled, tmp_path / "export", format="voc")
    assert result.images == 4 and result.remarks.total() == 1
    with pytest.raises(UsageError, match="already holds"):
        pipeline.export(labelled, tmp_path / "export", format="voc")


@pytest.mark.parametrize("format", [*FORMATS, "drawn"])
def test_odd_names_and_very_wide_pictures_are_exported(format, detect, tmp_path):
    odd = os.fsdecode(b"caf\xe9")
    files = {
        f"{odd}/{odd}.png": scene(0).png(),
        f"{odd}.tar": tar_bytes({f"{odd}.png": scene(1).png()}),
        "wide.tiff": encoded(scene(2).picture.resize((70_000, 8)), "TIFF"),
    }
    detect(put(tmp_path / "in", files))
    result = pipeline.export(tmp_path / "out", tmp_path / odd, format=format)
    assert (result.images, result.remarks) == (3, {})
    sizes = sorted(Image.open(path).size for path in (tmp_path / odd / "images").iterdir())
    assert sizes == [(160, 96), (160, 96), (70_000, 8)]


def corrected(export):
    """The export's boxes, as CVAT would save them once a person had been through them."""
    saved = json.loads((export / "annotations.json").read_text()) | {"info": {}}
    return put(export.parent, {"corrected.json": json.dumps(saved).encode()}) / "corrected.json"


def test_corrections_find_an_original_whose_name_is_not_utf8(detect, tmp_path):
    detect(put(tmp_path / "in", {os.fsdecode(b"caf\xe9.png"): scene(0).png()}))
    pipeline.export(tmp_path / "out", tmp_path / "export", format="coco")
    assert detect(labels=corrected(tmp_path / "export")).mean_ap() == 1


@pytest.fixture
def copies(detect, tmp_path):
    """Shards of what an export made of in/, whose every picture it has to re-encode."""
    files = {f"{n}.jpg": stored_with(6, scene(n).picture) for n in range(30)}
    files["wide.tiff"] = encoded(scene(30).picture.resize((70_000, 8)), "TIFF")
    detect(put(tmp_path / "in", files))
    pipeline.export(tmp_path / "out", tmp_path / "export", format="coco")
    labels = corrected(tmp_path / "export")
    pipeline.pack(tmp_path / "export/images", tmp_path / "copies", labels=labels)
    pipeline.pack(tmp_path / "in", tmp_path / "originals", labels=labels)
    return tmp_path / "copies"


def test_a_model_has_seen_the_copies_of_what_it_was_trained_on(copies, detect, tmp_path):
    seen = table(tmp_path / "out", "images").content_hash.tolist()
    model = save_colour_model(tmp_path / "m", trained_on=seen)
    detect(copies, tmp_path / "scored", model=model)
    assert not set(table(tmp_path / "scored", "images").content_hash) & set(seen)
    with pytest.raises(UsageError, match="trained on every"):
        pipeline.calibrate(tmp_path / "scored", tmp_path / "t")
    with pytest.raises(UsageError, match="neither model was trained on"):
        promote(tmp_path / "registry", model, val=copies)

    pipeline.export(tmp_path / "scored", tmp_path / "again", format="coco")
    twice = (original_hash(path.read_bytes()) for path in (tmp_path / "again/images").iterdir())
    assert sorted(twice) == sorted(seen)


def test_training_keeps_a_copy_with_its_original(copies, tmp_path):
    def dataset(*folders):
        groups = [g for folder in folders for g in group_sources(find_input(folder).sources)]
        return Dataset(
            groups, None, [r for g in enumerate(groups) for r in survey(g, None, False)[0]]
        )

    train, held = hold_out(dataset(copies, tmp_path / "originals"))
    for side in (train, held):
        assert [record.group for record in side.records].count(0) == len(side) / 2 > 0
    assert not {r.original for r in train.records} & {r.original for r in held.records}
    with pytest.raises(UsageError, match="share 31 images"):
        refuse_overlap(dataset(copies), dataset(tmp_path / "originals"))


def test_a_model_trained_on_copies_has_seen_the_originals(
    copies, detect, model, monkeypatch, tmp_path
):
    train_in_process(monkeypatch)
    val = put(tmp_path / "val", labelled_files(range(50, 54)))
    trained = pipeline.train(copies, tmp_path / "next", from_model=model, val=val, epochs=1)
    detect(tmp_path / "originals", tmp_path / "scored", model=trained.model)
    with pytest.raises(UsageError, match="trained on every"):
        pipeline.calibrate(tmp_path / "scored", tmp_path / "t")


@pytest.mark.parametrize("name", ["detections", "images", "matches"])
def test_deleted_table_files_are_not_passed_over(name, detect, tmp_path):
    detect(put(tmp_path / "in", {"a.tar": shard(range(5)), "b.tar": shard(range(5, 9))}))
    next((tmp_path / "out" / name).rglob("*.parquet")).unlink()
    with pytest.raises(UsageError, match="went missing"):
        pipeline.export(tmp_path / "out", tmp_path / "export", format="coco")
    with pytest.raises(UsageError, match="went missing"):
        pipeline.calibrate(tmp_path / "out", tmp_path / "t")
    assert "went missing" in Path(write_report(tmp_path / "out")).read_text()
    detect()
    assert pipeline.export(tmp_path / "out", tmp_path / "export", format="coco").images == 9
