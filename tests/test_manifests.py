"""Manifests of paths, and the `inputs` table."""

import io
import json
import os

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline.core.errors import UsageError
from pipeline.inputs.finding import find_input
from pipeline.inputs.slices import read_input
from pipeline.workflows.detect import UnfinishedError
from tests.support.results import table
from tests.support.scenes import labelled_files, put, scene, shard
from tests.support.videos import video

PHOTOS = {f"photos/{name}.png": scene(seed).png() for seed, name in enumerate("abc")}
CLEAN = "id,path,note\n007,photos/a.png,NA\n010,photos/b.png,1.50\n"
ROWS = [
    {"id": "007", "path": "photos/a.png", "note": "NA"},
    {"id": "010", "path": "photos/b.png", "note": "1.50"},
]


def parquet_bytes(rows):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


def manifest(folder, content, name="list.csv"):
    put(folder, {name: content.encode() if isinstance(content, str) else content})
    return f"{folder}/{name}"


def own(out):
    rows = table(out, "inputs").astype(object)
    rows = rows.where(rows.notna(), None).assign(image=rows["image"].str.rpartition("/")[2])
    return rows.sort_values("image").to_dict("records")


@pytest.fixture
def photos(inputs):
    return put(inputs, PHOTOS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("a.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n\r\n")),
        ("a.csv", "sep=;\n" + CLEAN.replace(",", ";")),
        ("a.csv", "Images,,,\n,,,\n" + CLEAN.replace("\n", ",\n") + ",,,\n"),
        ("a.csv", CLEAN.replace("NA\n", "NA\nid,path,note\n")),
        ("a.tsv", CLEAN.replace(",", "\t")),
        ("a.jsonl", "\n\n".join(map(json.dumps, ROWS))),
        ("a.parquet", parquet_bytes(ROWS)),
    ],
    ids=range(8),
)
def test_each_form_gives_the_same_rows(photos, name, content):
    found = find_input(manifest(photos, content, name))
    assert [source.name for source in found.sources] == [f"{photos}/{r['path']}" for r in ROWS]
    assert found.manifests[0].rows.to_pylist() == ROWS


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
@pytest.mark.parametrize("header", ["", "Path\n"])
def test_every_spelling_of_a_file_is_one_image(photos, name, header):
    (photos / "linked").symlink_to(photos / "photos")
    paths = ["../photos/a.png", " ..\\photos\\a.png ", '"../linked/a.png"']
    paths += [f"{photos}/photos/./a.png", f"file://{photos}/photos/a.png"]
    found = find_input(manifest(photos, header + "\n".join(paths), f"lists/{name}"))
    assert [source.name for source in found.sources] == [f"{photos}/photos/a.png"]
    assert not found.unreachable and len(found.manifests[0].rows) == 5


@pytest.mark.parametrize(
    ("content", "asked", "taken"),
    [
        ("left,size\nphotos/a.png,3", None, "a"),
        ("mask,Image Path\nphotos/a.png,photos/b.png", None, "b"),
        ("file,shot\n17,photos/c.png", None, "c"),
        ("left,right\nphotos/a.png,photos/b.png", "Right", "b"),
        ("photos/a.png,photos/b.png", "column_2", "b"),
    ],
)
def test_the_image_column_is_found(photos, content, asked, taken):
    [source] = find_input(manifest(photos, content), image_column=asked).sources
    assert source.name == f"{photos}/photos/{taken}.png"


@pytest.mark.parametrize(
    ("name", "content", "asked", "says"),
    [
        ("a.csv", "left,right\na.png,b.png", None, "columns left, right .* --image-column"),
        ("a.csv", "url,thumb\nhttp://a/page,b.png", None, "columns url, thumb"),
        ("a.csv", "size,count\n1,2", None, "No column .* size, count"),
        ("a.csv", CLEAN, "file", "no column `file`. It has id, path, note"),
        ("a.csv", CLEAN + "1,c.png,x,y\n", None, "line 4, has 4 values for 3"),
        ("a.csv", CLEAN + '1,"c.png,x\n', None, "quotes"),
        ("a.csv", CLEAN.encode("utf-16"), None, "not UTF-8"),
        ("a.csv", "path\n", None, "no rows"),
        ("a.txt", "lost.png", None, "lost.png, which does not exist"),
        ("a.jsonl", '{"path": "a.png"}\n[1]', None, "line 2, is not a JSON object"),
    ],
)
def test_what_cannot_be_told_is_said(photos, name, content, asked, says):
    with pytest.raises(UsageError, match=says):
        find_input(manifest(photos, content, name), image_column=asked)


def test_only_new_rows_are_labelled_and_columns_change_without_the_network(detect, place, out):
    folder = put(f"{place}/in", PHOTOS)
    path = manifest(folder, CLEAN + "011,photos/b.png,again\n")
    assert detect(path).tally.images == 2
    assert [row["id"] for row in own(out)] == ["007", "010", "011"]
    assert set(table(out, "inputs")["image"]) == set(table(out, "images")["image"])

    manifest(folder, "path,id,site\nphotos/b.png,9,x\nphotos/c.png,8,y\n")
    assert detect(path).tally.images == 1
    manifest(folder, "path,id,site\nphotos/b.png,9,z\nphotos/c.png,8,y\n")
    assert detect(path).tally.units == 0
    assert [(row["image"], row["id"], row["site"], row["note"]) for row in own(out)] == [
        ("a.png", "007", None, "NA"),
        ("b.png", "9", "z", None),
        ("c.png", "8", "y", None),
    ]
    assert detect(f"{folder}/photos").tally.units == 0


def test_a_missing_file_is_reported_and_labelled_once_it_is_there(detect, photos, out):
    path = manifest(photos, CLEAN + "1,photos/d.png,\n2,,\n3,ftp://me:secret@host/e.png,\n")
    with pytest.raises(UnfinishedError, match=r"d\.png, which does not exist") as raised:
        detect(path)
    assert len(table(out, "images")) == 2 and len(table(out, "inputs")) == 5
    assert "secret" not in f"{raised.value} {table(out, 'inputs').to_csv()}"
    put(photos, {"photos/d.png": scene(9).png()})
    assert detect(path, exclude=["ftp:*"]).tally.images == 1


def test_rows_may_name_labelled_images_shards_and_videos(detect, inputs, out):
    put(inputs, labelled_files(range(3)) | {"s.tar": shard([5, 6]), "v.mp4": video()})
    detect(manifest(inputs, "00001.png\ns.tar\nv.mp4", "lists.txt"))
    images = table(out, "images")
    assert (len(images), images["has_labels"].sum()) == (7, 3)


def test_a_list_inside_a_folder_is_no_manifest(detect, photos, out):
    manifest(photos, CLEAN)
    assert detect().tally.images == 3 and not (out / "inputs").exists()


def test_a_row_joins_the_name_that_its_image_already_has(detect, photos, out):
    (photos / "link.png").symlink_to(photos / "photos/a.png")
    detect(photos / "link.png")
    detect(manifest(photos, CLEAN))
    assert [row["image"] for row in own(out)] == ["b.png", "link.png"]
    assert set(table(out, "inputs")["image"]) == set(table(out, "images")["image"])


def test_manifests_with_other_columns_read_as_one_table(detect, photos, out):
    first = {"image": "photos/a.png", "n": 1, "tags": ["x"], "at": "2027-01-02", "box": {"x": 1}}
    second = {"path": "photos/b.png", "n": 2.5, "tags": "y", "box": {"y": 2}}
    detect(manifest(photos, json.dumps(first), "first.jsonl"))
    assert own(out)[0]["n"] == 1 and list(own(out)[0]["tags"]) == ["x"]
    detect(manifest(photos, json.dumps(second), "second.jsonl"))
    schemas = [pq.read_schema(file) for file in (out / "inputs").iterdir()]
    assert len(schemas) == 2 and schemas[0].equals(schemas[1])
    a, b = own(out)
    assert (a["image_2"], a["n"], a["tags"], a["at"]) == ("photos/a.png", 1, '["x"]', "2027-01-02")
    assert (b["path"], b["n"], b["tags"], b["at"]) == ("photos/b.png", 2.5, "y", None)
    assert (a["box"]["x"], b["box"]["y"]) == (1, 2)


def test_forget_takes_files_or_a_whole_manifest(detect, photos, out):
    path = manifest(photos, CLEAN)
    detect(path)
    detect(photos / "photos/c.png")
    pipeline.forget(out, photos / "photos/a.png")
    assert [row["image"] for row in own(out)] == ["b.png"]
    assert detect(path).tally.images == 1 and len(own(out)) == 2
    os.remove(path)
    assert pipeline.forget(out, path).images == 2
    assert table(out, "images")["key"].tolist() == ["c.png"] and not os.listdir(out / "inputs")


def test_a_parquet_shards_own_columns_are_kept(detect, place, out):
    def write(caption):
        rows = [
            {"key": "000", "jpg": scene(0).png(), "caption": caption, "mask": os.urandom(4000)},
            {"key": "001", "jpg": None, "caption": "gone", "mask": b""},
        ]
        return put(f"{place}/in", {"0.parquet": parquet_bytes(rows)})

    detect(folder := write("007"))
    joined = pd.merge(table(out, "images"), table(out, "inputs"), on="image")
    assert joined["caption"].tolist() == ["007", "gone"] and "mask" not in joined
    assert joined["error"].str.startswith("missing: ", na=False).tolist() == [False, True]
    assert detect(write("a cat")).tally.images == 0 and own(out)[0]["caption"] == "a cat"
    next((out / "inputs").iterdir()).unlink()
    assert detect(folder).tally.units == 0 and len(own(out)) == 2
    pipeline.forget(out, folder)
    assert not os.listdir(out / "inputs")


def test_a_darknet_list_finds_its_labels(inputs):
    files = {f"images/train/{n}.png": scene(n).png() for n in range(3)}
    files |= {f"labels/train/{n}.txt": scene(n).yolo() for n in range(3)}
    put(inputs, files | {"classes.txt": b"red\ngreen\nblue"})
    found = find_input(manifest(inputs, "./images/train/0.png\n./images/train/2.png", "train.txt"))
    assert [[o.class_name for o in s.truth.objects] for s in read_input(found)] == [
        [name for name, _ in scene(n).objects] for n in (0, 2)
    ]


def test_a_name_is_found_however_its_accents_are_composed(detect, place, out):
    stored = {"caf\u00e9.png": scene(0).png(), "Zu\u0308rich/a.png": scene(1).png()}
    rows = "path,lot\ncafe\u0301.png,1\nZ\u00fcrich/a.png,2\n"
    source = put(f"{place}/in", stored | {"m.csv": rows.encode()})
    assert detect(f"{source}/m.csv").tally.images == 2
    joined = table(out, "inputs").merge(table(out, "images"), on="image").sort_values("lot")
    assert joined.image.tolist() == [f"{source}/{name}" for name in stored]
