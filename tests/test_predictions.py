"""Predictions as other detectors save them: perfect boxes score 1, or the reason is given."""

import json

import pytest

import pipeline
from pipeline.core.errors import LabelError, UsageError
from tests.support.scenes import COLOURS, HEIGHT, WIDTH, coco_json, put, scene

SCENES = {f"{number:04}": scene(number) for number in (1, 2, 3)}
NAMES = b"names: [red, green, blue]"
NAMED = {f"{stem}.png": shown for stem, shown in SCENES.items()}
LABELS = {
    "coco from 0": {"l.json": coco_json(NAMED, int, int)},
    "coco from 1": {"l.json": coco_json(NAMED, int)},
    "voc": {f"{stem}.xml": shown.xml() for stem, shown in SCENES.items()},
    "yolo": {f"{stem}.txt": shown.yolo() for stem, shown in SCENES.items()} | {"data.yaml": NAMES},
}
BOXES = [
    (stem, COLOURS.index(name), [a, b, c - a, d - b])
    for stem, shown in SCENES.items()
    for name, (a, b, c, d) in shown.objects
]


@pytest.fixture
def score(tmp_path):
    def run(predictions, labels, **options):
        given = put(tmp_path / "run/predicted", predictions), tmp_path / "out"
        labels = put(tmp_path / "set/labels", LABELS[labels])
        return pipeline.evaluate(*given, labels=labels, **options)

    return run


def fractions(xywh):
    return [value / side for value, side in zip(xywh, [WIDTH, HEIGHT] * 2, strict=True)]


def ultralytics_text(ending=b" 0.9\n"):
    return {f"{stem}.txt": shown.yolo().replace(b"\n", ending) for stem, shown in SCENES.items()}


def ultralytics_json(first, file_names):
    results = [
        {"image_id": int(stem), "category_id": index + first, "bbox": xywh, "score": 0.9}
        | ({"file_name": f"{stem}.png"} if file_names else {})
        for stem, index, xywh in BOXES
    ]
    return {"predictions.json": json.dumps(results).encode()}


def voc_text(name_of, scale=1):
    files = dict.fromkeys((f"{stem}.txt" for stem in SCENES), b"")
    for stem, index, (x, y, width, height) in BOXES:
        corners = " ".join(str(value * scale) for value in (x + 1, y + 1, x + width, y + height))
        files[f"{stem}.txt"] += f"{name_of(index)} 0.9 {corners}\n".encode()
    return files


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("ending", [b" 0.9\n", b" .1 .1 .7 .2 .2 .8 .3 .3 .9 0.9\n"])
def test_ultralytics_text(labels, ending, score):
    class_list = {"data.yaml": NAMES} if labels == "voc" else {}
    run = score(ultralytics_text(ending) | class_list, labels)
    assert [run.mean_ap(protocol) for protocol in ("voc07", "coco")] == pytest.approx([1, 1])
    assert "0 as red, 1 as green, 2 as blue" in " ".join(run.notes)


@pytest.mark.parametrize("labels", ["coco from 0", "coco from 1"])
@pytest.mark.parametrize(("first", "file_names"), [(0, False), (1, False), (1, True)])
def test_ultralytics_json_of_any_version(first, file_names, labels, score):
    assert score(ultralytics_json(first, file_names), labels).mean_ap() == pytest.approx(1)


def test_ultralytics_results_of_each_image(score):
    files = {
        f"{stem}.json": json.dumps(
            [
                {"name": name, "class": 9, "confidence": 0.9}
                | {"box": dict(zip(("x1", "y1", "x2", "y2"), corners, strict=True))}
                for name, corners in shown.objects
            ]
        ).encode()
        for stem, shown in SCENES.items()
    }
    assert score(files, "voc").mean_ap() == pytest.approx(1)


@pytest.mark.parametrize("labels", ["voc", "yolo"])
def test_megadetector(labels, score):
    images = {stem: {"file": f"cam\\{stem}.png", "detections": []} for stem in SCENES}
    for stem, index, xywh in BOXES:
        images[stem]["detections"] += [{"category": str(index), "conf": 1, "bbox": fractions(xywh)}]
    failed = {"file": "x.png", "failure": "unreadable"}
    content = {
        "images": [*images.values(), failed],
        "detection_categories": dict(enumerate(COLOURS)),
    }
    assert score({"md.json": json.dumps(content).encode()}, labels).mean_ap() == pytest.approx(1)


@pytest.mark.parametrize("first", [0, 1])
def test_class_numbers_in_voc_text(first, score):
    assert score(voc_text(lambda index: index + first), "coco from 1").mean_ap() == pytest.approx(1)


def test_class_names_pair_other_names(score):
    names = {colour: f"{colour} square" for colour in COLOURS}
    predictions = voc_text(lambda index: f"{COLOURS[index]}_square")
    assert score(predictions, "voc", class_names=names).mean_ap() == pytest.approx(1)


@pytest.mark.parametrize(
    ("predictions", "labels", "cause"),
    [
        (voc_text(lambda _: "cat"), "voc", r"No predicted class \(cat\)"),
        (voc_text(COLOURS.__getitem__, 1 / WIDTH), "voc", "under a pixel"),
        (voc_text(lambda index: (index + 1) % 3), "coco from 1", "disagree with most objects"),
        (voc_text(COLOURS.__getitem__), "yolo", "whose sizes are unknown"),
        (ultralytics_text(), "voc", "classes are numbers .*data.yaml"),
        (ultralytics_text(b"\n"), "yolo", "save_conf=True"),
    ],
)
def test_predictions_that_could_only_score_nothing_are_refused(
    predictions, labels, cause, score, tmp_path
):
    with pytest.raises((UsageError, LabelError), match=cause):
        score(predictions, labels)
    assert not (tmp_path / "out").exists()
