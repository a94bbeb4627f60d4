"""Where tools put their labels, which of them a run takes, and what it says of the rest."""

import json

import pytest

from pipeline.core.errors import LabelError, LookonceError, UsageError
from pipeline.inputs.finding import find_input
from pipeline.inputs.slices import read_slices
from tests.support.labels import account, objects
from tests.support.scenes import coco_json, encoded, put, scene, tar_bytes, zip_bytes

A, B = scene(1), scene(2)
NAMES = b"red\ngreen\nblue\n"
SIDECAR = b"<x:xmpmeta xmlns:x='adobe:ns:meta/'/>"
HALF = coco_json({"b.png": B})[:90]


@pytest.fixture(params=["loose", "packed"])
def lay(request, tmp_path):
    return lambda files: put(
        tmp_path, {"s.tar": tar_bytes(files)} if request.param == "packed" else files
    )


@pytest.mark.parametrize(
    "broken",
    [
        {"labels.json": HALF},
        {"labels.json": b""},
        {"b.xml": B.xml()[:40]},
        {"b.txt": b"0 1 2", "classes.txt": NAMES},
        {"b.txt": B.yolo(), "data.yaml": b"names: [red, gr"},
        {"b.json": b'{"shapes": [{"shape_type": "rect'},
        {"annotations.xml": b"<annotations><image name="},
    ],
)
def test_a_half_written_label_file_stops_nothing_unless_it_was_named(broken, lay, tmp_path):
    folder = lay({"a.png": A.png(), "a.xml": A.xml(), "b.png": B.png()} | broken)
    assert objects(folder) == {"a.png": A.objects, "b.png": None}
    assert "Left out 1 label file that could not be read." in account(folder)
    with pytest.raises(LookonceError, match="|".join(broken)):
        objects(folder, labels=folder)


def test_detect_goes_on_past_a_half_written_file_and_names_it(detect, tmp_path):
    put(tmp_path / "in", {"a.png": A.png(), "a.xml": A.xml(), "labels.json": HALF})
    run = detect()
    assert run.mean_ap() == pytest.approx(1)
    assert "labels.json" in " ".join(run.notes)


def test_an_excluded_label_file_is_not_read(tmp_path):
    put(tmp_path, {"images/a.png": A.png(), "labels.json": HALF})
    for folder in (tmp_path, tmp_path / "images"):
        assert "labels.json" in account(folder)
        assert account(folder, exclude=["labels.json"]) == ""


def test_two_pictures_of_one_name_beside_xml(lay):
    both = {"a.png": A.png(), "a.tif": encoded(A.picture, "TIFF")}
    folder = lay(both | {"a.xml": SIDECAR})
    assert objects(folder) == {"a.png": None, "a.tif": None} and account(folder) == ""
    stated = A.xml().replace(b"<size>", b"<filename>a.tif</filename><size>")
    assert objects(lay(both | {"a.xml": stated})) == {"a.png": None, "a.tif": A.objects}
    with pytest.raises(LabelError, match="fits both"):
        objects(lay(both | {"a.xml": A.xml()}))


def test_a_sidecar_does_not_hide_other_labels(lay):
    files = {"a.png": A.png(), "a.xml": SIDECAR, "x.json": coco_json({"a.png": A})}
    assert objects(lay(files)) == {"a.png": A.objects}


def test_the_account(lay):
    folder = lay(
        {f"{name}.png": A.png() for name in "abc"}
        | {"a.xml": A.xml(), "gone.xml": A.xml(), "settings.json": b"{", "c.txt": b"a caption"}
        | {"x.json": coco_json(dict.fromkeys(["a.png", "b.png", "1.png", "2.png", "3.png"], A))}
    )
    summary, strays = account(folder).splitlines()
    assert summary == (
        "Found 3 label files with 7 entries, of which 2 fitted an image, "
        "and 1 gave way to another file's."
    )
    assert strays.startswith("No image fits 4 label entries: ") and strays.endswith("and 1 more.")
    assert "gone.xml, 1.png in " in strays


def test_named_labels_are_accounted_for_over_all_shards(tmp_path):
    put(tmp_path / "in", {f"{n}.tar": tar_bytes({f"{n}.png": A.png()}) for n in "ab"})
    labels = put(tmp_path / "labels", {f"{n}.xml": A.xml() for n in "abc"})
    said = account(tmp_path / "in", labels=labels)
    assert "3 entries, of which 2 fitted" in said and f"1 label entry: {labels}/c.xml." in said

    found = find_input(tmp_path / "in", labels=labels)
    for piece in read_slices(found.sources[:1], found.labels):
        found.account.add(piece.account)
    [said] = found.describe_labels()
    assert "1 fitted" in said and "1 shard that the run did not open" in said


@pytest.mark.parametrize("top", ["D:\\survey\\", "/home/me/", "../../"])
def test_absolute_names_keep_their_sub_folders(top, lay):
    labels = coco_json({f"{top}x/a.png": A, f"{top}y/a.png": B})
    folder = lay({"x/a.png": A.png(), "y/a.png": B.png(), "annotations.json": labels})
    expected = {"x/a.png": A.objects, "y/a.png": B.objects}
    assert objects(folder, 1) == objects(folder, 1, labels=folder) == expected


def cvat_project(scenes):
    images = (
        f'<image name="a.png" subset="{subset}">'
        + "".join(
            f'<box label="{name}" xtl="{a}" ytl="{b}" xbr="{c}" ybr="{d}"/>'
            for name, (a, b, c, d) in shown.objects
        )
        + "</image>"
        for subset, shown in scenes.items()
    )
    return f"<annotations>{''.join(images)}</annotations>".encode()


@pytest.mark.parametrize(
    "export",
    [
        {"annotations.xml": cvat_project({"Train": A, "Test": B})},
        {
            "annotations/instances_Train.json": coco_json({"a.png": A}),
            "annotations/instances_Test.json": coco_json({"a.png": B}),
        },
        {"obj.names": NAMES, "obj_Train_data/a.txt": A.yolo(), "obj_Test_data/a.txt": B.yolo()},
    ],
)
def test_cvat_projects_reuse_names(export, tmp_path):
    images = {"images/Train/a.png": A.png(), "images/Test/a.png": B.png()}
    expected = {"Train/a.png": A.objects, "Test/a.png": B.objects}
    assert objects(put(tmp_path / "whole", images | export), 1) == expected
    put(tmp_path / "apart", images | {"export.zip": zip_bytes(export)})
    assert objects(tmp_path / "apart/images", 1, labels=tmp_path / "apart/export.zip") == expected


def test_cvats_yolo_zip_against_the_originals(tmp_path):
    export = {"obj.names": NAMES, "obj_train_data/a.txt": A.yolo()}
    export["train.txt"] = b"data/obj_train_data/a.png"
    put(tmp_path, {"in/day/a.png": A.png(), "task.zip": zip_bytes(export)})
    assert objects(tmp_path / "in", labels=tmp_path / "task.zip") == {"a.png": A.objects}
    put(tmp_path, {"all.zip": zip_bytes(export | {"obj_train_data/a.png": A.png()})})
    assert objects(tmp_path / "all.zip", split="train") == {"a.png": A.objects}


@pytest.mark.parametrize(
    "labels",
    [
        {"labels.json": coco_json({"a.png": A})},
        {"labels.xml": cvat_project({"": A})},
        {"labels/a.xml": A.xml()},
    ],
)
def test_fiftyones_data_folder(labels, tmp_path):
    put(tmp_path, {"data/a.png": A.png()} | labels)
    assert objects(tmp_path / "data") == objects(tmp_path) == {"a.png": A.objects}


def test_the_raw_text_that_a_converter_left_gives_way(lay):
    files = {"images/a.png": A.png(), "labels/a.txt": A.yolo(), "classes.txt": NAMES}
    assert objects(lay(files | {"annotations/a.txt": b"32,50,84,9,1,1,0,0"})) == {
        "a.png": A.objects
    }


def test_the_voc_kits_masks_are_no_photos(lay):
    masks = {f"VOC/Segmentation{kind}/a.png": B.png() for kind in ("Class", "Object")}
    folder = lay({"VOC/JPEGImages/a.png": A.png(), "VOC/Annotations/a.xml": A.xml()} | masks)
    assert objects(folder, 1) == {"JPEGImages/a.png": A.objects}


def data_set(train, val, settings):
    files = {f"{train}/b.png": B.png(), f"{val}/a.png": A.png(), "runs/plot.png": B.png()}
    files[f"{val.replace('images', 'labels')}/a.txt"] = A.yolo()
    return files | {"data.yaml": f"names: [red, green, blue]\n{settings}".encode()}


DATA_SETS = [
    data_set("train/rgb/images", "val/rgb/images", "train: train/rgb/images\nval: val/rgb/images"),
    data_set("train/images", "valid/images", "train: ../train/images\nval: ../valid/images"),
    data_set(
        "Vis-DET-train/images",
        "Vis-DET-val/images",
        "path: ../datasets/Vis\ntrain: Vis-DET-train/images\nval: Vis-DET-val/images\ntest:",
    ),
    data_set("x/1/images", "y/1/images", "train: C:\\me\\x\\1\\images\nval: [/me/y/1/images/]"),
    data_set("images/p", "images/q", "path: .\nTrain: images/p\nValidation: lists/q.txt")
    | {"lists/q.txt": b"data/images/q/a.png"},
]


@pytest.mark.parametrize("files", DATA_SETS)
def test_data_yaml_paths(files, lay):
    folder = lay(files)
    assert objects(folder, split="val") == {"a.png": A.objects}
    assert objects(folder, split="train") == {"b.png": None}


@pytest.mark.parametrize("files", DATA_SETS)
def test_data_yaml_as_input(files, tmp_path):
    put(tmp_path, files | {"other.yaml": b"names: [x, y, z]\nval: runs"})
    assert objects(tmp_path / "data.yaml", split="val") == {"a.png": A.objects}
    assert objects(tmp_path / "data.yaml") == {"a.png": A.objects, "b.png": None}


@pytest.mark.parametrize(
    "paths",
    [
        "path: ../datasets/set\nval: images/val",
        "path: set\nval: images/val",
        "path: TOP/datasets/set\nval: images/val",
        "val: TOP/datasets/set/images/val",
        "val: ../datasets/set/images/val",
    ],
)
def test_a_data_yaml_that_lies_elsewhere(paths, tmp_path):
    put(tmp_path / "datasets/set", data_set("images/train", "images/val", ""))
    text = f"names: [red, green, blue]\n{paths}".replace("TOP", str(tmp_path))
    put(tmp_path, {"cfg/my.yaml": text.encode()})
    assert objects(tmp_path / "cfg/my.yaml") == {"a.png": A.objects}


def test_data_yaml_in_s3(bucket):
    assert objects(put(bucket, DATA_SETS[1]) + "/data.yaml", split="val") == {"a.png": A.objects}


def test_a_missing_split_never_takes_anothers_images(tmp_path):
    put(tmp_path, data_set("rgb/images", "x/images", "train: rgb/images\nval: gone/rgb/images"))
    with pytest.raises(UsageError, match="no split called val"):
        objects(tmp_path, split="val")
    put(tmp_path, {"data.yaml": b"names: [a]\nval: gone/now"})
    with pytest.raises(UsageError, match="points to gone/now, which is not there"):
        objects(tmp_path / "data.yaml")


def test_labels_versions_are_those_of_the_first_release(released, tmp_path):
    tasks = [{"data": {"image": "/data/upload/1/0a1b2c3d-e.png"}, "annotations": [{"result": []}]}]
    value = {"x": 1.1, "y": 2.2, "width": 3.3, "height": 4.4, "rotation": 17}
    region = {"value": value | {"rectanglelabels": ["red"]}}
    tasks[0]["annotations"][0]["result"] = [region | {"original_width": 5, "original_height": 3}]
    put(
        tmp_path / "set",
        {f"{name}.png": A.png() for name in "abcdefg"}
        | {"a.xml": A.xml(), "b.txt": A.yolo(), "classes.txt": NAMES, "d.xml": SIDECAR}
        | {"x.json": coco_json({"c.png": A}), "t.json": json.dumps(tasks).encode()}
        | {"f.json": b'{"url": "x"}', "notes.csv": b"a,b", "README.md": b"Hello"},
    )
    put(tmp_path, {"s.tar": tar_bytes({"a.png": A.png()})})
    program = """
        import sys
        from pipeline.formats.sources import find_input
        folder, shard = sys.argv[1:]
        for source in find_input(folder).sources + find_input(shard, labels=folder).sources:
            print(source.labels_version)
    """
    folder, shard = tmp_path / "set", tmp_path / "s.tar"
    sources = find_input(folder).sources + find_input(shard, labels=folder).sources
    versions = [source.labels_version for source in sources]
    assert versions == released(program, folder, shard).splitlines()
    assert [bool(version) for version in versions] == [True] * 5 + [False] * 2 + [True]
