"""Thresholds, exports, corrections and packing: the way from detections back to training."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pycocotools.coco import COCO

import pipeline
from pipeline.core import boxes as box
from pipeline.core.digest import content_hash
from pipeline.core.errors import LookonceError, UsageError
from pipeline.inputs.sources import find_input, group_sources
from pipeline.metrics.matching import Outcome
from pipeline.metrics.thresholds import fit_thresholds
from pipeline.results import Output
from pipeline.storage.parquet import BOX_COLUMNS
from pipeline.training.dataset import survey
from tests.support.boxes import from_xywh
from tests.support.models import save_colour_model
from tests.support.results import lasting, table
from tests.support.scenes import (
    COLOURS,
    coco_json,
    encoded,
    labelled_files,
    put,
    scene,
    shard,
    stored_with,
    tar_bytes,
    zip_bytes,
)

FORMATS = ["coco", "yolo", "voc", "label-studio"]


def test_thresholds_give_verdicts_without_running_the_network(detect, tmp_path, worse_model):
    detect(put(tmp_path / "in", {"a.tar": shard(range(150), 3)}))
    before = lasting(tmp_path / "out", "detections")
    assert before.verdict.isna().all()
    accepted = []
    for target in (0.7, 0.95):
        pipeline.calibrate(tmp_path / "out", tmp_path / "t.json", target_precision=target)
        assert detect(thresholds=tmp_path / "t.json").tally.images == 0
        rows = table(tmp_path / "out", "detections").query("verdict == 'accept'")
        judged = rows.merge(table(tmp_path / "out", "matches"), on=["image", "label", *BOX_COLUMNS])
        assert target <= (judged.outcome == "correct").mean() < target + 0.1
        accepted.append(len(rows))
    assert accepted[0] > accepted[1] > 100

    detect(output=tmp_path / "fresh", thresholds=tmp_path / "t.json")
    pd.testing.assert_frame_equal(*(lasting(tmp_path / n, "detections") for n in ("out", "fresh")))
    exported = pipeline.export(
        tmp_path / "out", tmp_path / "e", format="coco", accepted_only=True, images=False
    )
    assert exported.boxes == accepted[1]
    with pytest.raises(UsageError, match="was fitted for"):
        detect(output=tmp_path / "other", model=worse_model, thresholds=tmp_path / "t.json")


def test_few_matches_are_pooled_and_cannot_promise_much(detect, tmp_path):
    detect(put(tmp_path / "in", labelled_files(range(10))))
    for target, reachable in ((0.9, True), (0.99, False)):
        fits = pipeline.calibrate(
            tmp_path / "out", tmp_path / "t", target_precision=target
        ).classes.values()
        assert [(fit.pooled, fit.threshold is not None) for fit in fits] == [(True, reachable)] * 3


def test_calibration_leaves_out_what_the_model_was_trained_on(detect, tmp_path):
    seen = [content_hash(scene(n).png()) for n in range(6)]
    model = save_colour_model(tmp_path / "m", trained_on=seen)
    detect(put(tmp_path / "in", labelled_files(range(6))), model=model)
    with pytest.raises(UsageError, match="trained on every"):
        pipeline.calibrate(tmp_path / "out", tmp_path / "t")
    detect(put(tmp_path / "in", labelled_files(range(6, 10))), model=model)
    assert pipeline.calibrate(tmp_path / "out", tmp_path / "t").images == 4


def test_thresholds_hold_on_photos_that_they_were_not_fitted_on(dev_output):
    held, figures = Output(dev_output), []
    model, hashes = (
        held.latest_model(),
        np.sort(table(dev_output, "images").content_hash.to_numpy()),
    )
    for seed in range(20):
        one, other = np.split(np.random.default_rng(seed).permutation(hashes), 2)
        fits = fit_thresholds(held.ranking(model, other), model, 0.9, 0.2).classes
        unseen = held.ranking(model, one).classes
        outcomes = np.concatenate(
            [
                own.predictions.outcome[own.predictions.score >= (fits[name].threshold or 2)]
                for name, own in unseen.items()
            ]
        )
        right, truths = (
            (outcomes == Outcome.CORRECT).sum(),
            sum(len(own.truth_images) for own in unseen.values()),
        )
        figures.append([right / (outcomes != Outcome.IGNORED).sum(), right / truths])
    precision, recall = np.mean(figures, 0)
    print(precision, recall)
    assert precision >= 0.88 and recall >= 0.35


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


def test_packing_keeps_every_image_and_label(detect, place, tmp_path):
    scenes = {f"{n}.png": scene(n, 3) for n in range(30)}
    coco = {name: shown.png() for name, shown in scenes.items()} | {"l.json": coco_json(scenes)}
    yolo = {
        "0.png": scene(40).png(),
        "0.txt": scene(40).yolo(),
        "classes.txt": "\n".join(COLOURS).encode(),
    }
    put(
        tmp_path / "in",
        {"a.zip": zip_bytes(coco), "b.tar": tar_bytes(yolo), "0.jpg": scene(41).png()},
    )
    result = pipeline.pack(tmp_path / "in", f"{place}/packed", shard_mb=0.004)
    assert (result.images, result.labelled) == (32, 31) and len(result.shards) > 2
    detect(), detect(f"{place}/packed", tmp_path / "again")
    pd.testing.assert_frame_equal(*(lasting(tmp_path / n, "ap") for n in ("out", "again")))


def test_packed_shards_are_even(tmp_path):
    pipeline.pack(
        put(tmp_path / "in", {f"{n}.jpg": bytes(10_000) for n in range(101)}),
        tmp_path / "to",
        shard_mb=0.25,
    )
    sizes = [path.stat().st_size for path in (tmp_path / "to").iterdir()]
    assert len(sizes) == 5 and max(sizes) < 1.1 * min(sizes)


def test_a_failed_pack_leaves_no_shards(tmp_path):
    put(tmp_path / "in", {"a.tar": shard(range(20)), "b.tar": b"cut"})
    with pytest.raises(LookonceError, match=r"b\.tar"):
        pipeline.pack(tmp_path / "in", tmp_path / "to", shard_mb=0.002)
    assert not list((tmp_path / "to").iterdir())
