"""`show`, `draw`, and the exports that are pictures."""

import base64
import json
from dataclasses import replace
from html import escape
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageColor
from typer.testing import CliRunner

import pipeline
from pipeline import storage
from pipeline.cli.app import app
from pipeline.core.errors import UsageError
from pipeline.report.colours import Palette
from pipeline.report.pictures import class_folders
from pipeline.yolov1.spec import ModelCard
from pipeline.yolov1.weights import save_network
from tests.support.browser import chromium, tags_of
from tests.support.models import colour_network
from tests.support.results import table
from tests.support.scenes import (
    COLOURS,
    encoded,
    labelled_files,
    put,
    scene,
    shard,
    stored_with,
    voc_xml,
)


@pytest.fixture
def out(detect, tmp_path):
    files = {f"cam1/{name}": data for name, data in labelled_files(range(5), 2).items()}
    files |= {"a.tar": shard(range(5, 12), 2), "turned.jpg": stored_with(6, scene(12).picture)}
    detect(put(tmp_path / "in", files | {"empty.png": encoded(Image.new("RGB", (30, 20)))}))
    return tmp_path / "out"


def shown(page):
    """The page's pictures, by image."""
    tags = tags_of(Path(page).read_text())
    images = [attributes["title"] for tag, attributes in tags if tag == "b"]
    data = (base64.b64decode(a["src"].partition(",")[2]) for tag, a in tags if tag == "img")
    return {image: Image.open(BytesIO(own)) for image, own in zip(images, data, strict=True)}


def near(pixels, colour, within=40):
    return (
        np.abs(np.asarray(pixels)[..., :3].astype(int) - ImageColor.getrgb(colour)) < within
    ).all(-1)


def test_show_takes_the_images_that_match(out, tmp_path, monkeypatch):
    page, boxes, images = tmp_path / "p.html", table(out, "detections"), table(out, "images").image
    assert pipeline.show(out, page).summary == "14 images" and set(shown(page)) == set(images)
    assert min(max(picture.size) for picture in shown(page).values()) >= 900

    pipeline.show(out, page, classes="Red", min_score=0.8)
    expected = set(boxes.query("label == 'red' and score >= 0.8").image)
    assert set(shown(page)) == expected and 0 < len(expected) < 10
    assert not any(f"{before}green" in page.read_text() for before in ("</span>", " "))

    monkeypatch.chdir(tmp_path)
    for glob, count in [
        *[("cam1", 5), ("./in/cam1/*[01].png", 2), ("a.tar", 7), ("a.tar#*", 7), ("*.jpg", 1)],
        *[("00007.png", 1), (images[0], 1), (tmp_path / "in", 14), (["cam1", "empty.*"], 6)],
        ("cam", 0),
    ]:
        assert pipeline.show(out, page, images=glob).images == count, glob
    assert "No image matches" in page.read_text()

    result = CliRunner().invoke(app, ["show", "out", "p.html", "--limit", "3"])
    assert "The first 3 of 14 images" in result.output and len(shown(page)) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": "gren"}, "Did you mean green"),
        ({"min_score": 50}, "from 0 to 1"),
        ({"limit": 0}, "at least 1"),
        ({"page": "in/turned.jpg"}, r"ends in \.html"),
    ],
)
def test_show_refuses_wrong_options(options, message, out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        pipeline.show(out, **{"page": "p.html"} | options)


def test_show_says_what_it_cannot_draw(out, tmp_path):
    (tmp_path / "in/turned.jpg").unlink()
    result = pipeline.show(out, tmp_path / "p.html", min_score=0.1)
    assert result.images == 12 and len(result.remarks) == 2
    assert all(escape(remark) in (tmp_path / "p.html").read_text() for remark in result.remarks)
    with pytest.raises(UsageError, match="vanished"):
        pipeline.show(out, tmp_path / "p.html", images="turned.jpg")


def test_show_in_a_browser(detect, tmp_path):
    attack = '"><img src=x onerror=document.write(1)><i id=injected>{{7*7}}'
    network = colour_network()
    network.spec = replace(network.spec, classes=(attack, "green", "blue"))
    save_network(str(tmp_path / "m"), network, ModelCard(name="m"))
    picture = Image.new("RGB", (160, 96))
    picture.paste((150, 0, 0), (40, 24, 80, 48))
    labels = voc_xml([(escape(attack), [100, 30, 150, 70])])
    files = {f"{attack}.png": encoded(picture), f"{attack}.xml": labels}
    detect(put(tmp_path / "in", files), model=tmp_path / "m")
    page = pipeline.show(tmp_path / "out", tmp_path / "p.html", images="*onerror*").page

    flags = ["--window-size=1400,900", f"--screenshot={tmp_path}/seen.png", "--dump-dom"]
    tags = tags_of(chromium(tmp_path / "c", *flags, page))
    assert "i" not in dict(tags) and [tag for tag, _ in tags].count("img") == 1
    screen = Image.open(tmp_path / "seen.png").convert("RGB")
    dark = near(screen, "black", 10)
    rows, columns = (np.flatnonzero(dark.sum(axis) > 200) for axis in (1, 0))
    assert columns[-1] - columns[0] > 600
    photo = screen.crop((columns[0], rows[0], columns[-1] + 1, rows[-1] + 1))
    scale = photo.width / 160

    def edge(x, top, bottom, colour):
        strip = photo.crop([round(scale * value) for value in (x - 1, top, x + 1, bottom)])
        return near(strip, colour, 70).any(1).mean()

    [colour] = (a["style"].split()[1] for _, a in tags if a.get("class") == "swatch")
    assert edge(40, 26, 46, colour) == edge(80, 26, 46, colour) == 1
    assert 0.4 < edge(100, 32, 68, "white") < 0.7 and edge(20, 32, 68, "white") == 0


@given(st.lists(st.integers(0, 200), max_size=60))
def test_classes_that_appear_together_differ_in_colour(numbers):
    names = list(map(str, numbers))
    colours = Palette(map(str, range(201))).colours(names)
    assert len(set(colours.values())) == len(set(names))


def test_a_class_keeps_its_colour_from_picture_to_picture():
    palette = Palette(["fish", "shark", "puffin"])
    assert palette.colours(["puffin"]).items() <= palette.colours(["fish", "puffin"]).items()


def test_a_prediction_is_drawn_in_one_call(model, out):
    picture = scene(3).picture.resize((640, 384))
    before, turned = picture.copy(), stored_with(6, picture)
    boxes = pipeline.load_detector(model).predict(picture)
    colours = Palette(boxes.label).colours(boxes.label)
    assert len(colours) > 1
    for image in (picture, np.asarray(picture), turned):
        drawn = pipeline.draw(image, boxes)
        assert drawn.size == picture.size and drawn._repr_png_()
        for row in boxes.itertuples():
            middle = round(row.x_min) + 1, round((row.y_min + row.y_max) / 2)
            assert drawn.getpixel(middle) == ImageColor.getrgb(colours[row.label])
        legend = np.asarray(drawn)[-8]
        assert all(near(legend, colour, 1).sum() > 5 for colour in colours.values())
    assert picture == before == pipeline.draw(picture, boxes[:0])
    with pytest.raises(UsageError, match="of 13 images"):
        pipeline.draw(picture, table(out, "detections"))
    with pytest.raises(UsageError, match="no label"):
        pipeline.draw(picture, [])


def test_crops_are_the_boxes_in_a_folder_for_each_class(out, place):
    result = pipeline.export(out, f"{place}/crops", format="crops", min_score=0.4)
    index = pd.read_csv(BytesIO(storage.read(f"{place}/crops/sources.csv")))
    expected = table(out, "detections").query("score >= 0.4")
    assert result.boxes == index.name.nunique() == len(expected)
    found = zip(index.image, index.name.str.partition("/")[0], strict=True)
    assert sorted(found) == sorted(zip(expected.image, expected.label, strict=True))
    for name, score in zip(index.name, index.score, strict=True):
        crop = Image.open(BytesIO(storage.read(f"{place}/crops/{name}")))
        assert crop.format == "JPEG" and 40 <= crop.width <= 42 and 24 <= crop.height <= 26
        brightness = np.asarray(crop).mean((0, 1))
        assert COLOURS[brightness.argmax()] == name.partition("/")[0]
        assert brightness.max() / 255 == pytest.approx(score, abs=0.12)


def test_any_class_name_makes_a_folder_of_its_own_inside_dest():
    names = ["../up", "a/b", "A_B", "a_b-2", "..", "sources.csv", "-x", "猫", "y" * 500]
    assert list(class_folders(names).values()) == [
        *("up", "a_b", "A_B-2", "a_b-2-2", "class", "sources_csv", "x", "猫", "y" * 60)
    ]


def test_drawn_pictures_are_upright_and_have_their_boxes(out, tmp_path):
    assert pipeline.export(out, tmp_path / "all", format="drawn").images == 14
    pipeline.export(out, tmp_path / "blue", format="drawn", classes=["blue"])
    boxes = table(out, "detections").query("label == 'blue'")
    index = pd.read_csv(tmp_path / "blue/sources.csv")
    assert set(index.image) == set(boxes.image) and len(index) < 14
    for name, image in index.values:
        picture = Image.open(tmp_path / "blue/images" / name)
        assert picture.size == (160, 96)
        row = boxes[boxes.image == image].iloc[0]
        box = picture.crop([round(row[c]) for c in ("x_min", "y_min", "x_max", "y_max")])
        assert near(box, Palette(["blue"]).colours(["blue"])["blue"], 90).sum() > 60


@pytest.mark.parametrize("format", ["coco", "yolo", "voc", "label-studio", "crops", "drawn"])
def test_every_export_takes_classes_and_a_least_score(format, out, tmp_path):
    boxes = table(out, "detections").query("label != 'red'")
    least = sorted(boxes.score)[len(boxes) // 2]
    flags = ["--format", format, "--classes", "blue,green", "--min-score", str(np.float32(least))]
    result = CliRunner().invoke(app, ["export", str(out), str(tmp_path / "e"), *flags])
    assert f"Exported {(boxes.score >= least).sum()} model-labelled boxes" in result.output
    if format == "coco":
        saved = json.loads((tmp_path / "e/annotations.json").read_text())
        assert [category["name"] for category in saved["categories"]] == ["green", "blue"]
        assert len(saved["annotations"]) == (boxes.score >= least).sum()
        assert len(saved["images"]) == 14
