"""Each labelling tool's own format, with the shapes and addresses that it really writes."""

import base64
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from label_studio_sdk.converter.brush import mask2rle

from pipeline.core.errors import LabelError, UsageError
from pipeline.inputs.finding import find_input
from pipeline.inputs.slices import read_input
from tests.support.labels import account, objects
from tests.support.scenes import HEIGHT, WIDTH, put, scene

PNG = scene(1).png()
BOX = [40, 24, 80, 48]
DOG = [("dog", BOX)]
TURNED = [("dog", [48, 16, 72, 56])]  # BOX, by 90 degrees about its centre


def read(folder, files):
    """The objects of a.png, with these files beside it."""
    return objects(put(folder, {"a.png": PNG} | files))["a.png"]


def dump(content):
    return json.dumps(content).encode()


def coco(*annotations):
    return dump(
        {
            "images": [{"id": 1, "file_name": "a.png", "width": WIDTH, "height": HEIGHT}],
            "categories": [{"id": 0, "name": "empty"}, {"id": 1, "name": "dog"}],
            "annotations": [{"id": 7, "image_id": 1, "category_id": 1} | a for a in annotations],
        }
    )


RLE = {"counts": [0, 1], "size": [HEIGHT, WIDTH]}


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        ({"bbox": [80, 48, -40, -24]}, DOG),
        ({"bbox": [0.25, 0.25, 0.25, 0.25]}, DOG),
        ({"bbox": [40, 24, 40, 24], "attributes": {"rotation": 90.0}}, TURNED),
        ({"bbox": [40, 24, 40, 24], "attributes": {"rotation": 30}, "segmentation": RLE}, DOG),
        ({"bbox": [], "segmentation": [[40, 24, 50, 30, 45, 31], [60, 30, 80, 48, 70, 30]]}, DOG),
        ({"category_id": 0}, []),
        ({}, None),
        ({"segmentation": RLE}, None),
    ],
)
def test_coco_shapes(annotation, expected, tmp_path):
    assert read(tmp_path, {"x.json": coco(annotation)}) == expected


@pytest.mark.parametrize(("attributes", "crowd"), [({"occluded": False}, False), (None, True)])
def test_cvats_masks_are_no_crowds_but_cocos_are(attributes, crowd, tmp_path):
    mask = {"bbox": [1, 1, 9, 9], "iscrowd": 1, "segmentation": RLE, "attributes": attributes}
    [sample] = read_input(find_input(put(tmp_path, {"a.png": PNG, "x.json": coco(mask)})))
    assert sample.truth.objects[0].crowd is crowd


def test_a_slip_of_the_mouse_is_no_fraction(tmp_path):
    content = json.loads(coco({"bbox": [0, 0, 1, 1]}, {"bbox": [9, 9, 9, 9], "image_id": 2}))
    content["images"].append({"id": 2, "file_name": "b.png"})
    assert read(tmp_path, {"x.json": dump(content)}) == [("dog", [0, 0, 1, 1])]


def test_a_bad_coco_annotation_is_named_with_its_image(tmp_path):
    put(tmp_path, {"a.png": PNG, "x.json": coco({"bbox": [1, 2, "wide", 4]})})
    with pytest.raises(LabelError, match=r"x\.json, annotation 7 of a\.png: .*wide"):
        find_input(tmp_path, labels=tmp_path / "x.json")


def cvat(shapes):
    image = f'<image id="0" name="a.png" width="{WIDTH}" height="{HEIGHT}">{shapes}</image>'
    return f"<annotations><version>1.1</version>{image}</annotations>".encode()


CVAT_BOX = '<box label="dog" xtl="40" ytl="24" xbr="80" ybr="48"/>'


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        (CVAT_BOX, DOG),
        (CVAT_BOX.replace("/>", ' rotation="270"/>'), TURNED),
        ('<ellipse label="dog" cx="60" cy="36" rx="20" ry="12" rotation="90"/>', TURNED),
        ('<polygon label="dog" points="40,30;60.5,24;80,48"/>', DOG),
        ('<mask label="dog" rle="0, 960" left="40" top="24" width="40" height="24"/>', DOG),
        (
            '<polygon label="dog" points="40,24;45,24;45,30" group_id="1"/>'
            '<polygon label="dog" points="70,40;80,40;80,48" group_id="1"/>',
            DOG,
        ),
        (CVAT_BOX + '<points label="nose" points="50,30"/><tag label="night"/>', DOG),
        ("", []),
        ('<points label="dog" points="50,30"/>', None),
        ('<tag label="dog"/>', None),
        (CVAT_BOX + '<cuboid label="car"/>', None),
    ],
)
def test_cvat_shapes(shapes, expected, tmp_path):
    assert read(tmp_path, {"annotations.xml": cvat(shapes)}) == expected


@pytest.mark.parametrize(
    ("kind", "points", "expected"),
    [
        ("rectangle", [[80, 24], [40, 48]], DOG),
        ("polygon", [[40, 30], [60, 24], [80, 48]], DOG),
        (None, [[40, 30], [60, 24], [80, 48]], DOG),
        ("circle", [[60, 36], [63, 40]], [("dog", [55, 31, 65, 41])]),
        ("point", [[60, 36]], None),
        ("cuboid", [[60, 36], [70, 40]], None),
    ],
)
def test_labelme_shapes(kind, points, expected, tmp_path):
    shapes = [{"label": "dog", "points": points, "shape_type": kind}]
    assert read(tmp_path, {"a.json": dump({"shapes": shapes, "imagePath": "a.png"})}) == expected
    assert expected or f"a.json (a {kind})" in account(tmp_path)


RECTANGLE = {"x": 25, "y": 25, "width": 25, "height": 25}
BRUSHED = np.zeros((HEIGHT, WIDTH), np.uint8)
BRUSHED[24:30, 50:80] = BRUSHED[40:48, 40:45] = 255
SIZE = {"original_width": WIDTH, "original_height": HEIGHT}


def tasks(*values, data=None):
    result = [{"id": "same", "type": "shape", "value": value, **SIZE} for value in values]
    return dump([{"data": data or {"image": "a.png"}, "annotations": [{"result": result}]}])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([RECTANGLE, RECTANGLE | {"labels": ["dog"]}], DOG),
        ([RECTANGLE, RECTANGLE | {"choices": ["dog"]}], DOG),
        ([RECTANGLE | {"rectanglelabels": ["dog"]}, RECTANGLE | {"choices": ["blurred"]}], DOG),
        ([RECTANGLE | {"rectanglelabels": ["dog"]}] * 2, DOG * 2),
        ([{"points": [[25, 30], [40, 25], [50, 50]], "polygonlabels": ["dog"]}], DOG),
        (
            [
                {"x": 37.5, "y": 37.5, "radiusX": 12.5, "radiusY": 12.5, "rotation": 90}
                | {"ellipselabels": ["dog"]}
            ],
            TURNED,
        ),
        ([{"format": "rle", "rle": mask2rle(BRUSHED), "brushlabels": ["dog"]}], DOG),
        ([RECTANGLE], None),
        ([RECTANGLE | {"rectanglelabels": []}], None),
        ([{"x": 25, "y": 25, "width": 0.3, "keypointlabels": ["dog"]}], None),
        ([{"imageDataURL": "data:", "bitmasklabels": ["dog"]}], None),
        ([{"choices": ["dog"]}], None),
    ],
)
def test_label_studio_shapes(values, expected, tmp_path):
    assert read(tmp_path, {"export.json": tasks(*values)}) == expected
    assert expected or "Left 1 image unlabelled" in account(tmp_path)


CLOUD = base64.urlsafe_b64encode(b"s3://bucket/day 1/c (2).png").decode()


@pytest.mark.parametrize(
    "data",
    [
        {"image": "/data/upload/3/0a1b2c3d-c_2.png"},
        {
            "image": "http://localhost:8080/storage-data/uploaded/?filepath=upload/3/0a1b2c3d-c_2.png"
        },
        {"site": "north", "photo": "/data/local-files/?d=set%5Cday%201%5Cc%20(2).png"},
        {"note": "see b.png", "img": "gs://bucket/day 1/c (2).png"},
        {"image": f"/tasks/9/resolve/?fileuri={CLOUD}"},
        {"image": "https://example.org/day%201/c%20(2).png?signature=1"},
        {"image": "D:\\set\\day 1\\c (2).png"},
    ],
)
def test_label_studio_addresses_lead_to_the_originals(data, tmp_path):
    export = tasks(RECTANGLE | {"rectanglelabels": ["dog"]}, data=data)
    put(tmp_path, {"in/day 1/c (2).png": PNG, "in/b.png": PNG, "export.json": export})
    found = objects(tmp_path / "in", labels=tmp_path / "export.json")
    assert found == {"b.png": None, "c (2).png": DOG}


def test_label_studios_other_exports_against_the_originals(tmp_path):
    minimal = {"image": "/data/upload/1/0a1b2c3d-a.png", "annotator": 1, "annotation_id": 1}
    minimal |= {"box": [RECTANGLE | SIZE], "kind": [RECTANGLE | SIZE | {"labels": ["dog"]}]}
    exports = [
        {"min.json": dump([minimal])},
        {"result.json": coco({"bbox": [40, 24, 40, 24]}).replace(b"a.png", b"../u/0a1b2c3d-a.png")},
        {"labels/0a1b2c3d__a.txt": b"0 .375 .375 .25 .25", "classes.txt": b"dog"},
    ]
    put(tmp_path, {"in/a.png": PNG})
    for number, files in enumerate(exports):
        labels = put(tmp_path / str(number), files)
        assert objects(tmp_path / "in", labels=labels) == {"a.png": DOG}


def test_a_date_in_front_of_a_name_is_no_upload_prefix(tmp_path):
    labels = coco({"bbox": [40, 24, 40, 24]}).replace(b"a.png", b"20270104-a.png")
    assert read(tmp_path, {"x.json": labels}) is None


@pytest.mark.parametrize(
    ("settings", "keypoints"),
    [
        ("kpt_shape: [3, 2]", ".1 .1 .9 .9 .5 .5"),
        ("kpt_shape: [2, 3]", ".1 .1 1 .9 .9 1"),
        ("", ".1 .1 2 .9 .9 1"),
        ("", ".1 .1 1 0 0 0 .9 .9 1"),
    ],
)
def test_yolo_pose_rows(settings, keypoints, tmp_path):
    row, classes = f"0 .375 .375 .25 .25 {keypoints}", f"names: [dog]\n{settings}"
    assert read(tmp_path, {"a.txt": row.encode(), "data.yaml": classes.encode()}) == DOG


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("filename,width,height,class,xmin,ymin,xmax,ymax\na.png,160,96,dog,41,25,80,48", DOG),
        (
            "\ufeffMy labels\r\n\r\nYMax;Label;X_Min;Y Min;xmax;Image\r\n48,0;dog;41;25;80;a.png",
            DOG,
        ),
        ("ImageID,LabelName,Confidence,XMin,XMax,YMin,YMax\na,/m/0bt9lr,1,.25,.5,.25,.5", DOG),
        ("filename,class,xmin,ymin,xmax,ymax\na.png,,,,,", []),
        ("filename,class,xmin,ymin,xmax,ymax\na.png,dog,,,,", None),
        ("filename,class,score,xmin,ymin,xmax,ymax\na.png,dog,0.9,41,25,80,48", None),
        ("filename,class,xmin,ymin,xmax,ymax\na.png,dog,41,5,25,80,48", None),
        ("a.png,41,25,80,48,dog", None),
    ],
)
def test_csv(text, expected, tmp_path):
    files = {"boxes.csv": text.encode(), "metadata/classes.csv": b"/m/0bt9lr,dog"}
    assert read(tmp_path, files) == expected
    assert expected is not None or "boxes.csv" in account(tmp_path)


CARD = b"""---
dataset_info:
  features:
  - name: weather
    dtype: {class_label: {names: [dry, wet]}}
  - name: objects
    sequence:
    - name: category
      dtype: {class_label: {names: {'0': cat, '1': dog}}}
---
# Pets: a *data set*
"""
HUGGING_FACE = [
    {"bbox": [[40, 24, 40, 24]], "category": [1]},
    {"bbox": [[40, 24, 40, 24]], "categories": ["dog"]},
    [{"bbox": [40, 24, 40, 24], "label": 1}],
    {"bbox": [BOX], "category": [1], "area": [960]},
]


@pytest.mark.parametrize("found", HUGGING_FACE)
def test_hugging_face_image_folder(found, tmp_path):
    metadata = dump({"file_name": "a.png", "objects": found})
    files = {"train/a.png": PNG, "train/metadata.jsonl": metadata, "README.md": CARD}
    assert objects(put(tmp_path, files)) == {"a.png": DOG}


@pytest.mark.parametrize("found", HUGGING_FACE)
def test_hugging_face_parquet(found, tmp_path):
    names = {"feature": {"names": ["cat", "dog"], "_type": "ClassLabel"}}
    features = {"info": {"features": {"label": {"names": ["x"]}, "objects": {"category": names}}}}
    rows = [
        {"image": {"bytes": PNG, "path": name}, "objects": value}
        for name, value in (("a.png", found), ("b.png", None))
    ]
    table = pa.Table.from_pylist(rows, metadata={"huggingface": dump(features)})
    pq.write_table(table, buffer := io.BytesIO())
    assert objects(put(tmp_path, {"a.parquet": buffer.getvalue()})) == {"a.png": DOG, "b.png": None}


def test_hugging_face_corners_are_told_by_the_images_size(tmp_path):
    found = {"bbox": [[100, 50, 150, 90]], "category": [3]}
    row = {"file_name": "a.png", "width": WIDTH, "height": HEIGHT, "objects": found}
    assert read(tmp_path, {"metadata.jsonl": dump(row)}) == [("3", [100, 50, 150, 90])]
    assert "Classes go by their numbers" in account(tmp_path)


@pytest.mark.parametrize(
    "xml",
    [
        "<annotation><folder>März</folder></annotation>".encode("cp1252"),
        '<?xml version="1.0" encoding="GB2312"?><annotation>照片</annotation>'.encode("gb2312"),
    ],
)
def test_xml_in_an_old_code_page_says_to_save_it_as_utf8(xml, tmp_path):
    assert read(tmp_path, {"a.xml": xml}) is None
    assert "a.xml" in account(tmp_path) and "as UTF-8" in account(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("via.json", b'{"a.png": {"regions": [{"shape_attributes": {"name": "rect"}}]}}'),
        ("create-ml.json", b'[{"image": "a.png", "annotations": [{"label": "dog"}]}]'),
        ("a.png.json", b'{"objects": [{"classTitle": "dog", "points": {"exterior": []}}]}'),
        ("dlib.xml", b"<dataset><images><image><box top='1'/></image></images></dataset>"),
        ("video.xml", b"<annotations><track><box frame='0'/></track></annotations>"),
        ("label_2/a.txt", b"Car 0.00 0 -1.5 599.4 156.4 629.7 189.2 2.8 2.6 12.3 0.4 1.4 69.4"),
        ("wheat.csv", b'image_id,bbox\na,"[1, 2, 3, 4]"'),
        ("export.ndjson", b'{"data_row": {}, "bounding_box": {}}'),
        ("train.tfrecord", b"\0"),
        ("_annotations.txt", b"a.png 40,24,80,48,0 1,2,3,4,1"),
        ("yolo/a.txt", b"0 .5 .5 .1 .1"),
    ],
)
def test_labels_in_another_form_are_named(name, content, tmp_path):
    assert read(tmp_path, {name: content}) is None
    assert name in account(tmp_path)
    with pytest.raises((UsageError, LabelError), match=name.rpartition("/")[2]):
        find_input(tmp_path, labels=tmp_path / name)


def test_cocos_other_tasks_are_named_only_where_they_are_all_there_is(tmp_path):
    labels = coco({"bbox": [40, 24, 40, 24]})
    assert read(tmp_path, {"person_keypoints_x.json": labels}) is None
    assert "person_keypoints_x.json" in account(tmp_path)
    assert read(tmp_path, {"instances_x.json": labels}) == DOG
    assert "person_keypoints_x.json" not in account(tmp_path)
