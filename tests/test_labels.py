"""Label files as people save them, and the layouts that they keep them in."""

import json
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.annotations.exports import WRITERS, Exported
from pipeline.annotations.voc import parse_voc
from pipeline.annotations.writing import voc_xml
from pipeline.annotations.yolo import ClassList, parse_class_list, parse_yolo
from pipeline.core.boxes import as_boxes
from pipeline.core.errors import LabelError, LookonceError, UsageError
from pipeline.core.pictures import Geometry
from pipeline.core.records import TrueObject, Truth
from pipeline.inputs.finding import find_input
from pipeline.inputs.slices import read_input
from tests.support.labels import account, objects
from tests.support.scenes import HEIGHT, WIDTH, coco_json, put, scene, tar_bytes

A, B = scene(1), scene(2)
NAMES = b"red\ngreen\nblue\n"
YAML = b"train: ../train/images\nval: ../valid/images\nnames: [red, green, blue]"
BOM = "\ufeff".encode()
CLASSES = ClassList({0: "cat", 1: "dog"})


LAYOUTS = {
    "voc beside": {"a.png": A.png(), "A.XML": A.xml()},
    "voc with both extensions": {"a.png": A.png(), "a.png.xml": A.xml()},
    "voc folders": {"x/JPEGImages/a.png": A.png(), "x/Annotations/a.xml": A.xml()},
    "yolo beside": {"a.png": A.png(), "a.txt": BOM + A.yolo(), "classes.txt": BOM + NAMES},
    "yolo by split": {"images/val/a.png": A.png(), "labels/val/a.txt": A.yolo(), "data.yaml": YAML},
    "yolo by roboflow": {"val/images/a.png": A.png(), "val/labels/a.txt": A.yolo(), "d.yml": YAML},
    "coco beside": {"a.png": A.png(), "_annotations.coco.json": BOM + coco_json({"a.png": A})},
    "coco folders": {
        "val2017/a.png": A.png(),
        "annotations/instances_val2017.json": coco_json({"a.png": A}),
        "annotations/captions_val2017.json": b'{"images": [], "annotations": [{"caption": ""}]}',
    },
    "coco from windows": {"images/a.png": A.png(), "x.json": coco_json({"D:\\set\\a.png": A})},
    "coco with text ids and gaps": {
        "a.png": A.png(),
        "x.json": coco_json(
            {"b.png": B, "a.png": A}, ["7", "007"].__getitem__, [90, 0, 3].__getitem__
        ),
    },
}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_usual_layouts(layout, packed, tmp_path):
    put(tmp_path, {"a.tar": tar_bytes(LAYOUTS[layout])} if packed else LAYOUTS[layout])
    assert objects(tmp_path) == {"a.png": A.objects}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_naming_the_image_or_its_folder_finds_the_same_labels(layout, tmp_path):
    image = put(tmp_path / "set", LAYOUTS[layout]) / next(iter(LAYOUTS[layout]))
    assert objects(image) == objects(image.parent) == {"a.png": A.objects}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_labels_named_elsewhere(layout, tmp_path):
    labels = {name: data for name, data in LAYOUTS[layout].items() if not name.endswith(".png")}
    put(tmp_path / "labels", labels)
    put(tmp_path / "in", {"s.tar": tar_bytes({"a.png": A.png()}), "other.png": B.png()})
    found = objects(tmp_path / "in", labels=tmp_path / "labels")
    assert found == {"a.png": A.objects, "other.png": None}


def test_equal_names_in_different_folders_keep_their_own_labels(tmp_path):
    put(tmp_path / "in", {"x/a.png": A.png(), "y/a.png": B.png(), "z/a.png": B.png()})
    put(tmp_path / "labels", {"x/a.xml": A.xml(), "y/a.xml": B.xml()})
    found = read_input(find_input(tmp_path / "in", labels=tmp_path / "labels"))
    labelled = [s.truth and [(o.class_name, o.box) for o in s.truth.objects] for s in found]
    assert labelled == [A.objects, B.objects, None]
    with pytest.raises(LabelError, match="fits both"):
        find_input(tmp_path / "in", labels=tmp_path / "labels/x")


def test_one_label_is_never_shared_by_members_of_two_shards(detect, tmp_path):
    put(tmp_path / "in", {f"{n}.tar": tar_bytes({"a.png": s.png()}) for n, s in enumerate([A, B])})
    flat = put(tmp_path / "flat", {"a.xml": A.xml()})
    for use in (
        partial(detect, labels=flat),
        partial(detect, labels=flat),  # nor by a rerun that finds every unit done
        partial(pipeline.pack, tmp_path / "in", tmp_path / "packed", labels=flat),
        partial(pipeline.train, tmp_path / "in", tmp_path / "model", labels=flat),
    ):
        with pytest.raises(LookonceError, match=r"fits both .*\d.tar#a.png and .*\d.tar#a.png"):
            use()
    by_shard = put(tmp_path / "by-shard", {"0.tar/a.xml": A.xml(), "1.tar/a.xml": B.xml()})
    assert detect(labels=by_shard).mean_ap() == pytest.approx(1)


def test_two_coco_files_that_disagree_are_not_guessed_between(tmp_path):
    files = {"a.png": A.png(), "1.json": coco_json({"a.png": A}), "2.json": coco_json({"a.png": B})}
    with pytest.raises(LabelError, match=r"labelled twice.*--labels"):
        find_input(put(tmp_path, files))


@pytest.mark.parametrize("name", [b"null", b'""'])
def test_a_coco_category_without_a_name(name, tmp_path):
    labels = coco_json({"a.png": A}).replace(b'"red"', name)
    with pytest.raises(LabelError, match=r"x\.json: category 1 has no name"):
        find_input(put(tmp_path, {"a.png": A.png(), "x.json": labels}), labels=tmp_path)


def test_an_empty_yolo_file_means_checked_and_a_missing_one_unlabelled(tmp_path):
    put(tmp_path, {"a.png": A.png(), "a.txt": b"", "b.png": B.png(), "classes.txt": NAMES})
    assert objects(tmp_path) == {"a.png": [], "b.png": None}


def test_yolo_labels_without_a_class_list(tmp_path):
    folder = put(tmp_path / "set", {"images/a.png": A.png(), "labels/a.txt": A.yolo()})
    assert "labels/a.txt has no class list" in account(folder)
    with pytest.raises(UsageError, match="no class list"):
        find_input(folder, labels=folder / "labels")


SPLITS = {
    "voc": {
        "JPEGImages/a.png": A.png(),
        "JPEGImages/b.png": B.png(),
        "ImageSets/Main/val.txt": BOM + b"\r\na\r\n",
        "ImageSets/Segmentation/val.txt": b"b",
    },
    "folders": {"valid/images/a.png": A.png(), "train/images/b.png": B.png()},
    "yaml": {"x/a.png": A.png(), "y/b.png": B.png(), "data.yaml": b"val: C:\\d\\x\nnames: [a]"},
    "list of paths": {"x/a.png": A.png(), "x/b.png": B.png(), "val.txt": b"/home/me/x/a.png"},
    "coco": {"a.png": A.png(), "b.png": B.png(), "instances_val.json": coco_json({"a.png": A})},
}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("layout", SPLITS)
def test_splits(layout, packed, tmp_path):
    put(tmp_path, {"a.tar": tar_bytes(SPLITS[layout])} if packed else SPLITS[layout])
    assert list(objects(tmp_path, split="val")) == ["a.png"]
    with pytest.raises(UsageError, match="no split called dev"):
        objects(tmp_path, split="dev")


def test_shards_named_for_their_split(tmp_path):
    put(
        tmp_path,
        {"val-0.tar": tar_bytes({"a.png": b""}), "trainval-0.tar": tar_bytes({"b.png": b""})},
    )
    assert list(objects(tmp_path, split="val")) == ["a.png"]


def test_voc_as_labelling_tools_write_it():
    xml = b"""<annotation><size><width>0</width><height>0</height></size><object>
        <part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>
        <bndbox><ymax>40</ymax><xmax> 30.5 </xmax><ymin>21</ymin><xmin>11.25</xmin></bndbox>
        <name> person </name></object></annotation>"""
    truth, remarks = parse_voc(BOM + xml, "a.xml").fitted(Geometry(100, 50))
    assert truth.objects == (TrueObject("person", [10.25, 20, 30.5, 40]),)
    assert "size of 0" in remarks[0]


def test_a_size_mismatch_is_flagged():
    assert "another size" in Truth((), (200, 100)).fitted(Geometry(100, 50))[1][0]


@pytest.mark.parametrize(
    "text",
    [
        "1 0.5 0.25 0.2 0.1",
        "\r\n1.0\t0.5\t0.25\t0.2\t0.1\t0.93\r\n\r\n",
        "1,0.5,0.25,0.2,0.1",
        "1, 0.5, 0.25, 0.2, 0.1",
        "1;0,5;0,25;0,2;0,1",
        "1 0.4 0.2 0.6 0.22 0.5 0.3",
    ],
)
def test_yolo_lines(text):
    truth = parse_yolo(text.encode(), "a.txt", CLASSES)
    assert truth.objects[0].class_name == "dog"
    np.testing.assert_allclose(truth.boxes, [[0.4, 0.2, 0.6, 0.3]])


def test_a_small_overshoot_is_clipped_and_counted():
    truth, remarks = parse_yolo(b"0 0.937 0.5 0.2 0.2", "", CLASSES).fitted(Geometry(100, 100))
    assert truth.boxes[0, 2] == 100 and "clipped" in remarks[0]


@pytest.mark.parametrize(
    ("line", "cause"),
    [("0 50 60 20 20", "pixels"), ("2 .5 .5 .1 .1", "class 2"), ("0 .5 nan .1 .1", "finite")],
)
def test_bad_yolo_lines_name_the_file_and_line(line, cause):
    with pytest.raises(LabelError, match=f"a.txt, line 2.*{cause}"):
        parse_yolo(f"\n{line}".encode(), "a.txt", CLASSES)


def test_class_names_that_yaml_would_take_for_other_things():
    assert parse_class_list(b"names:\n  0: no\n  2: 007", "data.yaml") == {0: "no", 2: "007"}


def test_label_studio_counts_only_what_was_submitted(tmp_path):
    def task(name, **more):
        return {"data": {"image": f"/data/upload/3/0a1b2c3d-{name}"}, **more}

    value = {"x": 25, "y": 50, "width": 25, "height": 25, "rectanglelabels": ["red"]}
    drawn = [{"result": [{"type": "rectanglelabels", "value": value}]}]
    tasks = [
        task("a.png", annotations=drawn),
        task("b.png", annotations=[{"result": [], "was_cancelled": True}], predictions=drawn),
        task("c.png", annotations=[], drafts=drawn),
        task("d.png", annotations=[{"result": []}]),
    ]
    put(tmp_path, {f"in/{n}.png": A.png() for n in "abcd"} | {"t.json": json.dumps(tasks).encode()})
    found = objects(tmp_path / "in", labels=tmp_path / "t.json")
    assert found == {
        "a.png": [("red", [40, 48, 80, 72])],
        "b.png": None,
        "c.png": None,
        "d.png": [],
    }


corner = st.floats(0, 1000)
name = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1)


@given(st.lists(st.tuples(name, corner, corner, corner, corner, st.booleans(), st.booleans())))
def test_voc_written_is_voc_read(rows):
    written = Truth(
        tuple(TrueObject(n, [x, y, x + w, y + h], *f) for n, x, y, w, h, *f in rows), (9, 8)
    )
    read = parse_voc(voc_xml("a.png", written), "a.xml")
    np.testing.assert_allclose(read.boxes, written.boxes, atol=1e-6)
    assert [o._replace(box=0) for o in read.objects] == [o._replace(box=0) for o in written.objects]


@given(st.data())
def test_damaged_label_files_parse_or_name_themselves(data):
    parsers = [
        (A.xml(), lambda text: parse_voc(text, "FILE")),
        (A.yolo(), lambda text: parse_yolo(text, "FILE", ClassList(dict(enumerate("abc"))))),
        (YAML, lambda text: parse_class_list(text, "FILE.yaml")),
    ]
    clean, parse = data.draw(st.sampled_from(parsers))
    at = data.draw(st.integers(0, len(clean)))
    try:
        parse(clean[:at] + data.draw(st.binary(max_size=4)) + clean[at + 2 :])
    except LabelError as error:
        assert "FILE" in str(error) and "\n" not in str(error)


def test_public_data_sets_as_they_come(data):
    coco, yolo = (
        list(read_input(find_input(data / "aquarium" / form))) for form in ("coco", "yolo")
    )
    assert sum(len(sample.truth.objects) for sample in coco) == 53
    for one, other in zip(coco, yolo, strict=True):
        in_pixels, _ = other.truth.fitted(Geometry(*one.truth.size))
        np.testing.assert_allclose(in_pixels.boxes, one.truth.boxes, atol=1.5)
        assert [o.class_name for o in one.truth.objects] == [
            o.class_name for o in other.truth.objects
        ]
    sizes = [len(objects(data / "bccd.tar", split=split)) for split in ("train", "val", "test")]
    assert sizes == [205, 87, 72]


CLASS_NAMES = ["cat", "no", "007", "Café & <bar>", "dining table"]
pixel = st.integers(0, 90)
drawn = st.lists(st.tuples(st.sampled_from(CLASS_NAMES), pixel, pixel, pixel, pixel), max_size=4)


@pytest.mark.parametrize("format", WRITERS)
@settings(max_examples=15)
@given(st.lists(drawn, min_size=1, max_size=3))
def test_what_is_exported_is_read_back(format, tmp_path_factory, rows):
    folder, written = tmp_path_factory.mktemp("export"), {}
    for number, row in enumerate(rows):
        written[f"{number}.png"] = [
            (name, [min(a, c), min(b, d), max(a, c) + 2, max(b, d) + 2]) for name, a, b, c, d in row
        ]
        put(folder, {f"images/{number}.png": b""})
    images = [exported(name, boxes) for name, boxes in written.items()]
    WRITERS[format](str(folder), CLASS_NAMES, images)
    assert objects(folder) == objects(folder / "images", labels=folder) == written
    assert all(sample.truth.model_labelled for sample in read_input(find_input(folder)))


def exported(name, boxes):
    classes, corners = [name for name, _ in boxes], as_boxes([box for _, box in boxes])
    return Exported(
        name, name, WIDTH, HEIGHT, "m", classes, [0.5] * len(boxes), [None] * len(boxes), corners
    )
