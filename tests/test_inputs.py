"""Shards, folders and globs, on disk and in S3."""

import io
import random
import subprocess
import sys
import time
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import storage
from pipeline.core.errors import LookonceError, NothingFoundError, ShardError, UsageError
from pipeline.core.threads import threaded_map
from pipeline.inputs.finding import find_input
from pipeline.inputs.parquet import open_parquet
from pipeline.inputs.slices import read_input, read_slices
from pipeline.storage.archives import open_archive
from pipeline.storage.s3 import S3Store
from tests.support.scenes import labelled_files, put, scene, tar_bytes, zip_bytes

PNG = scene(0).png()
FILES = labelled_files(range(5))
IMAGES = {name: data for name, data in FILES.items() if name.endswith(".png")}


def samples(path, **options):
    return list(read_input(find_input(path, **options)))


def keys(path, **options):
    return sorted(sample.key for sample in samples(path, **options))


def parquet(columns):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer, row_group_size=2)
    return buffer.getvalue()


SHARDS = {
    "a.tar": tar_bytes(FILES),
    "a.TAR.GZ": tar_bytes(FILES, "gz"),
    "a.tar.bz2": tar_bytes(FILES, "bz2"),
    "a.tar.xz": tar_bytes(FILES, "xz"),
    "a.tar.zst": pa.compress(tar_bytes(FILES), "zstd", asbytes=True),
    "really-gzip.tar": tar_bytes(FILES, "gz"),
    "labels-last.tar": tar_bytes(sorted(FILES.items(), key=lambda item: item[0][-3:])),
    "joined.tar": tar_bytes(labelled_files(range(2))) + tar_bytes(labelled_files(range(2, 5))),
    "a.zip": zip_bytes(FILES),
}


@pytest.mark.parametrize("name", SHARDS)
def test_each_kind_of_shard(name, place):
    found = samples(put(place, {name: SHARDS[name]}))
    assert {s.key: s.data for s in found} == IMAGES
    assert found[3].image == f"{place}/{name}#00003.png"
    assert [(o.class_name, o.box) for o in found[3].truth.objects] == scene(3).objects


@pytest.mark.parametrize("name", sorted({*SHARDS, "a.parquet"} - {"joined.tar"}))
def test_a_cut_shard_is_never_taken_for_a_shorter_one(name, tmp_path):
    whole = SHARDS.get(name) or parquet({"image": list(IMAGES.values())})
    content = len(whole.rstrip(b"\0"))
    for end in {0, 100, 1024, 1536, content // 2, content - 20} - set(range(content, 10_000)):
        put(tmp_path, {name: whole[:end]})
        with pytest.raises(ShardError, match=name):
            samples(tmp_path)


def test_a_bad_header_in_the_middle_of_a_tar(tmp_path):
    damaged = bytearray(SHARDS["a.tar"])
    damaged[damaged.index(b"00003.png") + 1] = 0xFF
    with pytest.raises(ShardError):
        samples(put(tmp_path, {"a.tar": damaged}))


def test_parquet_as_hugging_face_writes_it(tmp_path):
    paths = ["a.png", None, "twice.png", "twice.png"]
    column = [
        {"bytes": data, "path": path} for data, path in zip(IMAGES.values(), paths, strict=False)
    ]
    found = samples(put(tmp_path, {"a.parquet": parquet({"label": [1] * 4, "image": column})}))
    assert [s.key for s in found] == ["a.png", "row-1", "row-2/twice.png", "row-3/twice.png"]
    assert [s.data for s in found] == list(IMAGES.values())[:4]


@pytest.mark.parametrize("group_rows", [7, 300])
def test_parquet_rows_in_any_order_cost_two_passes_at_most(group_rows, tmp_path, monkeypatch):
    images = [b"%d" % row * 50 for row in range(300)]
    pq.write_table(pa.table({"image": images}), tmp_path / "a.parquet", row_group_size=group_rows)
    decoded, iter_batches = [], pq.ParquetFile.iter_batches

    def counting(*args, **options):
        for batch in iter_batches(*args, **options):
            decoded.append(len(batch))
            yield batch

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", counting)
    shuffled = random.Random(0).choices(range(300), k=600)
    for order, passes in ((range(300), 1), (range(299, -1, -1), 2), (shuffled, 2)):
        decoded.clear()
        with open_parquet(storage.stat(f"{tmp_path}/a.parquet")) as shard:
            read = [shard.members[f"row-{row}"].read() for row in order]
        assert read == [images[row] for row in order]
        assert sum(decoded) <= passes * 300


def test_zip_names_in_the_code_page_of_windows(tmp_path):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as zipped:
        info = zipfile.ZipInfo("H?ndin.png")
        info.create_system = 0
        zipped.writestr(info, PNG)
    put(tmp_path, {"a.zip": buffer.getvalue().replace(b"H?ndin", "Hündin".encode("cp850"))})
    assert keys(tmp_path) == ["Hündin.png"]
    with open_archive(storage.stat(f"{tmp_path}/a.zip")) as shard:
        assert shard.find("H\\x81ndin.png").read() == PNG  # as the first release stored it


def test_a_zip_in_deflate64_says_so(tmp_path):
    zipped = bytearray(zip_bytes({"a.png": PNG}))
    zipped[8] = zipped[zipped.rindex(b"PK\1\2") + 10] = 9
    with pytest.raises(ShardError, match=r"a\.zip is compressed with Deflate64"):
        samples(put(tmp_path, {"a.zip": zipped}))


def test_img2dataset_layouts(tmp_path):
    sidecars = {"000.jpg": PNG, "000.txt": b"a photo of a cat", "000.json": b'{"url": "x"}'}
    files = {
        "a.parquet": parquet({"key": ["001", "002"], "jpg": [PNG, None]}),
        "b.tar": tar_bytes(sidecars),
        "b.parquet": parquet({"key": ["000"], "status": ["success"]}),
    }
    found = [(s.key, s.data, s.truth) for s in samples(put(tmp_path, files))]
    assert found == [("001.jpg", PNG, None), ("002.jpg", b"", None), ("000.jpg", PNG, None)]


@pytest.mark.parametrize("pack", [None, tar_bytes, zip_bytes])
def test_awkward_names(pack, place):
    names = ["a b.png", "é+ü.JPEG", "#1.png", "100%25.png", "22.05.png", "d.v2/a_jpg.rf.12ab.jpg"]
    files = dict.fromkeys([*names, "no-extension"], PNG)
    files |= {name.rpartition(".")[0] + ".xml": scene(0).xml() for name in names}
    files |= {"d/._a.jpg": b"x", "__MACOSX/a.jpg": b"x", ".DS_Store": b"x", "LICENSE": b"text"}
    put(place, {"a.tar" if pack is tar_bytes else "a.zip": pack(files)} if pack else files)
    found = samples(place)
    assert len(found) == 7
    assert all(any(s.image.endswith(name) and s.truth for s in found) for name in names)


def test_names_that_are_not_utf8(tmp_path):
    put(tmp_path, {"caf\udce9.png": PNG, "a.tar": tar_bytes({"th\udce9.png": PNG})})
    assert keys(tmp_path) == ["caf\\xe9.png", "th\\xe9.png"]


def test_a_repeated_member_is_reported(tmp_path):
    put(tmp_path, {"a.tar": tar_bytes([("a.png", b"old"), ("a.png", PNG)])})
    [piece] = read_slices(find_input(tmp_path).sources, None)
    assert [s.data for s in piece.samples] == [PNG]
    assert "repeats" in next(iter(piece.remarks))


def test_globs_prefixes_and_exclusions(place):
    names = ["2027-01/a.png", "2027-01/deep/b.png", "2027-02/c.png", "old [1]/d.png", "e-07.png"]
    put(place, dict.fromkeys(names, PNG))
    assert keys(f"{place}/2027-*/*.png") == ["a.png", "c.png"]
    assert keys(f"{place}/2027-*") == ["a.png", "b.png", "c.png"]
    assert keys(f"{place}/**/[bd].png") == ["b.png", "d.png"]
    assert keys(f"{place}/old [1]") == ["d.png"]
    assert keys(place + "/e-{05..09}.png") == ["e-07.png"]
    assert keys(place, exclude=["deep", "c.*", f"{place}/e-07.png"]) == ["a.png", "d.png"]
    assert keys(place, skip=f"{place}/2027-01") == ["c.png", "d.png", "e-07.png"]


def test_a_listing_past_a_thousand_keys(bucket):
    from pipeline import storage
    from pipeline.core.threads import threaded_map

    list(threaded_map(lambda n: storage.write(f"{bucket}/{n}.png", b""), range(1010)))
    assert len(find_input(bucket).sources) == 1010


def test_a_link_back_to_an_ancestor_ends(tmp_path):
    put(tmp_path, {"d/a.png": PNG})
    (tmp_path / "d/loop").symlink_to(tmp_path)
    assert keys(tmp_path) == ["a.png"]


def test_missing_and_empty_inputs(place):
    with pytest.raises(NothingFoundError, match="does not exist"):
        find_input(f"{place}/nowhere")
    with pytest.raises(NothingFoundError, match="no images"):
        find_input(put(place, {"notes.pdf": b"x"}))


def test_keys_in_an_address_are_refused_without_being_repeated():
    with pytest.raises(UsageError) as error:
        find_input("s3://user:hunter2@bucket/a")
    assert "hunter2" not in str(error.value)


def test_a_file_that_changes_after_its_listing_is_not_read(place):
    found = find_input(put(place, {"a.tar": SHARDS["a.tar"]}))
    put(place, {"a.tar": SHARDS["joined.tar"]})
    with pytest.raises(LookonceError, match="changed while"):
        list(read_input(found))


def test_large_shards_are_cut_in_the_same_places_every_time(tmp_path):
    put(tmp_path, {"a.tar": tar_bytes({f"{n}.png": b"x" for n in range(2500)})})
    sources = find_input(tmp_path).sources
    assert [len(piece.samples) for piece in read_slices(sources, None)] == [1024, 1024, 452]
    assert [piece.samples[0].key for piece in read_slices(sources, None, {0, 2})] == ["1024.png"]


def test_bombs_are_refused_within_a_memory_cap(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr("a.png", bytes(300 << 20))
    laughs = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
    xml = f'<!DOCTYPE a [<!ENTITY e0 "ha">{laughs}]><annotation>&e12;</annotation>'.encode()
    packed = pa.compress(tar_bytes({"a.png": bytes(300 << 20)}), "zstd", asbytes=True)
    put(tmp_path, {"b.tar.zst": packed, "c.tar": tar_bytes({"a.png": PNG, "a.xml": xml})})
    program = """if True:
        import resource, sys, psutil
        from pipeline.inputs.slices import *
        from pipeline.inputs.finding import find_input
        cap = psutil.Process().memory_info().vms + (200 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        for source in find_input(sys.argv[1]).sources:
            try:
                print(*(s.account.remarks() for s in read_slices([source], None)))
            except LookonceError as error:
                print(error)
    """
    said = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert said.stdout.count("times its size") == 2 and "XML entities" in said.stdout, said.stderr


def test_threads_share_one_s3_client(monkeypatch):
    made = []
    monkeypatch.setenv("AWS_REGION", "not-asked-for-before")
    monkeypatch.setattr(S3Store, "__init__", lambda store: made.append(store) or time.sleep(0.05))
    monkeypatch.setattr(S3Store, "stat", lambda store, _uri: store)
    assert set(threaded_map(storage.stat, ["s3://bucket/key"] * 16)) == {made[0]}
