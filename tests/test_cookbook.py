"""Each recipe of the cookbook, against answers that follow from how the pictures were made."""

import ast
import re
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

import pipeline
from pipeline.metrics.thresholds import ClassThreshold, Thresholds
from pipeline.results.tables import TABLES
from pipeline.yolov1.spec import ModelCard
from pipeline.yolov1.weights import save_network
from tests.support.models import colour_network
from tests.support.scenes import encoded, put, voc_xml
from tests.support.workers import label_in_process

PAGE = (Path(__file__).parents[1] / "docs/cookbook.md").read_text()
START, *_ = re.findall(r"```python\n(.*?)```", PAGE, re.S)
RECIPES = dict(re.findall(r"^#+ ([^\n]*\?)\n.*?```python\n(.*?)```", PAGE, re.S | re.M))
CLASSES = ("dog", "person", "cat")


def picture(name, *things, wrong=0):
    """Squares of a class and a brightness, which is its score. The last `wrong` have no label."""
    image, objects = Image.new("RGB", (160, 96)), []
    for n, (label, brightness) in enumerate(things):
        objects.append((label, (40 * n, 0, 40 * n + 40, 24)))
        image.paste(tuple(brightness * (label == c) for c in CLASSES), objects[-1][1])
    return {f"{name}.png": encoded(image), f"{name}.xml": voc_xml(objects[: len(objects) - wrong])}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """`plain` has two runs with default settings, and `judged` one with thresholds."""
    root, network = tmp_path_factory.mktemp("cookbook"), colour_network()
    network.spec = replace(network.spec, classes=CLASSES)
    save_network(str(root / "m"), network, ModelCard(name="m"))
    first = picture("dog", ("dog", 250)) | picture("twin", ("dog", 250)) | picture("empty")
    second = picture("faint", ("dog", 130), ("person", 200), ("person", 210))
    second |= picture("cats", ("person", 220), ("cat", 150), ("cat", 240), wrong=1)
    with pytest.MonkeyPatch.context() as patch:
        label_in_process(patch)
        for files in (first, second | {"bad.jpg": b"no"}):
            run = pipeline.detect(put(root / "in", files), root / "plain", model=root / "m")
        fit = ClassThreshold(threshold=0.3, precision=1, recall=1, accepted=1, pooled=False)
        Thresholds(model=run.model, target_precision=0.9, images=1, classes={"dog": fit}).save(
            str(root / "t")
        )
        pipeline.detect(root / "in", root / "judged", model=root / "m", thresholds=root / "t")
    return root


def names(images):
    return sorted(Path(image).stem for image in images)


ANSWERS = {
    "What did the last night find?": (dict, {"dog": 3, "person": 3, "cat": 2}),
    "Which images surely show a dog?": (names, ["dog", "twin"]),
    "Which show a dog, at a precision that I chose?": (names, ["dog", "faint", "twin"]),
    "Which show both a dog and a person?": (names, ["faint"]),
    "How many boxes do images have, empty ones included?": (dict, {0: 1, 1: 2, 3: 2}),
    "Which files failed, and why?": (
        lambda a: (names(a.image), a.error.iloc[0][:10]),
        (["bad"], "not a JPEG"),
    ),
    "Where does the object fill much of the frame?": (
        lambda a: a.share.round(4).tolist(),
        [1 / 16] * 8,
    ),
    "Which images are copies of each other?": (lambda a: list(map(names, a)), [["dog", "twin"]]),
    "Which classes are weakest?": (
        lambda a: (a.label.iloc[0], a.ap.round(2).tolist()),
        ("cat", [0.5, 1, 1]),
    ),
    "Which confident boxes are wrong?": (
        lambda a: (names(a.image[:1]), a.label.iloc[0]),
        (["cats"], "cat"),
    ),
    "Has mAP moved from run to run?": (lambda a: a.round(2).tolist(), [1, 0.83]),
    "Are the nights getting slower?": (lambda a: a.images.tolist(), [3, 3]),
    "How many images show each class, night by night?": (
        lambda a: dict(zip(a.label, a.images, strict=True)),
        {"dog": 3, "person": 2, "cat": 1},
    ),
    "Which images have the most people?": (
        lambda a: [(Path(image).stem, people) for image, people in a.rows()],
        [("faint", 2), ("cats", 1)],
    ),
}


def answer(recipe, output):
    *steps, last = ast.parse(START.replace('"labels"', repr(str(output))) + recipe).body
    exec(compile(ast.Module(steps, []), "cookbook", "exec"), scope := {})
    return eval(ast.unparse(last), scope)


@pytest.mark.parametrize("question", RECIPES)
def test_a_recipe_gives_the_right_answer(question, outputs):
    reading, expected = ANSWERS[question]
    output = outputs / ("judged" if "verdict" in RECIPES[question] else "plain")
    assert reading(answer(RECIPES[question], output)) == expected


def test_every_recipe_is_checked():
    assert RECIPES.keys() == ANSWERS.keys() and PAGE.count("```python") == len(RECIPES) + 1


def test_duckdb_and_polars_read_every_table(outputs):
    import duckdb
    import polars as pl

    folders = [outputs / "plain" / name for name in TABLES if (outputs / "plain" / name).exists()]
    assert len(folders) >= 7
    for folder in folders:
        files, expected = f"{folder}/**/*.parquet", pd.read_parquet(folder)
        assert duckdb.read_parquet(files, hive_partitioning=True).df().shape == expected.shape
        assert pl.read_parquet(files, hive_partitioning=True).shape == expected.shape
