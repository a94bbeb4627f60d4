"""The tables that `detect` writes, through real Ray actors and a real S3 server."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from PIL import Image

import pipeline
from pipeline.core.errors import LookonceError, UsageError
from pipeline.core.progress import Progress
from pipeline.metrics.tables import AP
from pipeline.results.tables import AP_HISTORY, RUNS, UNIT_TABLES
from pipeline.storage import parquet
from tests.support.results import assert_same_results, lasting, table
from tests.support.scenes import encoded, labelled_files, put, scene, shard, tar_bytes, voc_xml

BOX = list(parquet.BOX_COLUMNS)


def test_s3_gives_the_rows_that_a_disk_gives_whatever_the_workers(
    ray_cluster, model, bucket, tmp_path
):
    files = {"a.tar": shard(range(20), 2), "b.tar": shard(range(20, 30), 2), "bad.jpg": b"no"}
    files |= labelled_files(range(30, 35), 2)
    run = pipeline.detect(put(tmp_path / "in", files), tmp_path / "out", model=model)
    pipeline.detect(put(f"{bucket}/in", files), f"{bucket}/out", model=model, workers=3)
    assert_same_results(f"{bucket}/out", tmp_path / "out", bucket, tmp_path)
    assert (run.tally.images, run.tally.errors, run.precision) == (36, 1, "int8")
    assert 0.8 < run.mean_ap() < 1
    assert 1 <= table(f"{bucket}/out", "runs").workers.item() <= 3  # the most that worked at once


def test_a_large_shard_is_shared_out_and_progress_arrives(ray_cluster, model, tmp_path):
    class Counting(Progress):
        detailed, images = True, 0

        def advance(self, work, images):
            self.images += images

    padded = {f"{n}.png": scene(n).png() + bytes(1 << 20) for n in range(140)}
    progress = Counting()
    put(tmp_path / "in", {"a.tar": tar_bytes(padded), "b.tar": shard([0])})
    run = pipeline.detect(
        tmp_path / "in", tmp_path / "out", model=model, workers=2, progress=progress
    )
    assert run.tally.units == 4
    assert table(tmp_path / "out", "images").image.nunique() == progress.images == 141


def test_boxes_are_pixels_of_the_original(detect, tmp_path):
    detect(put(tmp_path / "in", labelled_files([3])))
    found = table(tmp_path / "out", "detections")
    assert sorted(zip(found.label, found[BOX].round(3).values.tolist(), strict=True)) == sorted(
        scene(3).objects
    )
    [row] = table(tmp_path / "out", "images").to_dict("records")
    assert (row["width"], row["height"], row["detections"], row["key"]) == (160, 96, 3, "00003.png")
    assert row["image"] == row["source"] == str(tmp_path / "in/00003.png")


def test_every_table_keeps_its_schema_when_it_has_no_rows(detect, tmp_path):
    detect(put(tmp_path / "in", {"black.png": encoded(Image.new("RGB", (9, 5)))}))
    schemas = {name: UNIT_TABLES[name] for name in ("detections", "images", "matches")} | {
        "ap": AP,
        "ap_history": AP_HISTORY,
        "runs": RUNS,
    }
    for name, schema in schemas.items():
        [file] = parquet.table_files(f"{tmp_path}/out/{name}")
        assert pq.read_schema(file).equals(schema)
        assert pq.read_schema(file).metadata[b"lookonce.format_version"] == b"1"
        assert len(table(tmp_path / "out", name)) == (name in ("images", "runs"))
    assert table(tmp_path / "out", "images").detections.tolist() == [0]


def test_the_same_member_in_two_shards_is_two_images(detect, tmp_path):
    detect(put(tmp_path / "in", {"a.tar": shard([0]), "b.tar": shard([0])}))
    assert table(tmp_path / "out", "images").image.nunique() == 2


def test_a_member_that_climbs_out_of_its_shard_writes_nowhere(detect, tmp_path):
    put(tmp_path / "deep/in", {"a.tar": tar_bytes({"../../x.png": scene(0).png()})})
    detect(tmp_path / "deep/in", tmp_path / "deep/out")
    pipeline.export(tmp_path / "deep/out", tmp_path / "deep/export", format="yolo")
    assert table(tmp_path / "deep/out", "images").key.tolist() == ["../../x.png"]
    assert [path.name for path in tmp_path.iterdir()] == ["deep"]


def test_ap_ignores_min_score_unlabelled_images_and_unknown_classes(detect, tmp_path):
    shown = scene(0)
    objects = [(label.upper(), box) for label, box in shown.objects] + [("zebra", [0, 0, 9, 9])]
    files = {"a.png": shown.png(), "a.xml": voc_xml(objects), "unlabelled.png": scene(1).png()}
    run = detect(put(tmp_path / "in", files), min_score=1)
    assert table(tmp_path / "out", "detections").empty
    assert run.mean_ap() == 1 and "zebra (1)" in run.notes[0]


def test_objects_on_an_image_with_no_boxes_are_missed(detect, tmp_path):
    black = encoded(Image.new("RGB", (160, 96)))
    detect(put(tmp_path / "in", {"a.png": black, "a.xml": voc_xml([("red", [0, 0, 9, 9])])}))
    ap = table(tmp_path / "out", "ap").query("protocol == 'voc07'").set_index("label").ap
    assert ap["red"] == 0 and np.isnan(ap["blue"])
    assert table(tmp_path / "out", "matches").outcome.tolist() == ["missed"]


def test_ap_does_not_depend_on_sharding_order_or_names(detect, tmp_path):
    seeds = np.random.default_rng(0).permutation(60).tolist()
    detect(put(tmp_path / "one", {"a.tar": shard(range(60), 4)}), tmp_path / "a")
    detect(
        put(tmp_path / "many", {f"{n}.tar": shard(seeds[n::7], 4) for n in range(7)}),
        tmp_path / "b",
    )
    assert table(tmp_path / "a", "matches").score.duplicated().sum() > 100  # so ties are at stake
    pd.testing.assert_frame_equal(
        lasting(tmp_path / "a", "ap"), lasting(tmp_path / "b", "ap"), check_exact=True
    )


def test_shards_without_any_image_are_an_error(detect, tmp_path):
    with pytest.raises(UsageError, match="holds no images"):
        detect(put(tmp_path / "in", {"a.tar": tar_bytes({"notes.txt": b"x"})}))


def test_a_missing_or_refused_bucket(detect, bucket, s3_server, monkeypatch):
    with pytest.raises(LookonceError, match="NoSuchBucket"):
        detect("s3://no-such-bucket/in")
    if s3_server.is_minio:  # moto accepts any key
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
        with pytest.raises(LookonceError, match="credentials") as error:
            detect(f"{bucket}/in")
        assert "a-wrong-secret" not in str(error.value)


def test_voc_finds_real_objects(detect, tmp_path):
    import skimage.data

    photos = {"cat.png": skimage.data.chelsea(), "person.png": skimage.data.astronaut()}
    put(
        tmp_path / "in", {name: encoded(Image.fromarray(pixels)) for name, pixels in photos.items()}
    )
    large = Image.fromarray(photos["cat.png"]).resize((4510, 3000))
    run = detect(
        put(tmp_path / "in", {"large.jpg": encoded(large, "JPEG", quality=95)}), model="voc"
    )
    best = table(tmp_path / "out", "detections").groupby("image").first()
    assert best.label.tolist() == ["cat", "cat", "person"] and run.precision == "int8"
    np.testing.assert_allclose(best[BOX].values[1] / 10, best[BOX].values[0], atol=8)


def test_the_default_models_accuracy(dev_output):
    assert table(dev_output, "ap").query("protocol == 'voc07'").ap.mean() >= 0.78


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("name", "target"), [("voc", 0.78), ("voc-fast", 0.708)])
def test_bundled_accuracy_from_s3(name, target, ray_cluster, data, bucket):
    put(f"{bucket}/in", {path.name: path.read_bytes() for path in (data / "voc/dev").iterdir()})
    default = pipeline.detect(f"{bucket}/in", f"{bucket}/int8", model=name)
    reference = pipeline.detect(f"{bucket}/in", f"{bucket}/fp32", model=name, precision="fp32")
    for run in (default, reference):
        print(name, run.precision, [run.mean_ap(p) for p in ("voc07", "voc12", "coco")])
    print(table(f"{bucket}/int8", "ap").query("protocol == 'voc07'")[["label", "truths", "ap"]])
    assert default.precision == "int8" and default.mean_ap() >= target
    assert abs(default.mean_ap() - reference.mean_ap()) <= 0.005
