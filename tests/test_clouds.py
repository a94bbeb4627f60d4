"""gs:// and az://. Every test gives keys or turns OAuth off, so nothing looks for an identity."""

import os

import pytest

import pipeline
from pipeline import storage
from pipeline.core.errors import DeniedError, StorageError, UsageError
from pipeline.results import Output
from tests.support.clouds import google_bucket
from tests.support.scenes import labelled_files, put, shard
from tests.support.servers import free_port
from tests.support.videos import video


@pytest.fixture
def az(azurite):
    return azurite.new_bucket(), azurite.environment


@pytest.fixture
def gs(s3_server):
    with google_bucket(s3_server) as found:
        yield found


@pytest.fixture(params=["az", "gs"])
def cloud(request, monkeypatch):
    bucket, variables = request.getfixturevalue(request.param)
    for name in [name for name in os.environ if name.startswith(("AZURE_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return bucket


def test_files_keep_their_names_and_versions(cloud, monkeypatch):
    names = ["a b/ü#1?%20+[x].jpg", "a b/deep/c.txt", "a b.txt"]
    put(cloud, {name: name.encode() for name in names} | {"folder": b""})
    listed = storage.list_files(cloud)
    assert [entry.uri for entry in listed] == sorted(f"{cloud}/{name}" for name in names)
    assert [storage.stat(entry.uri)[:3] for entry in listed] == [entry[:3] for entry in listed]
    [entry] = storage.list_files(f"{cloud}/a b", recursive=False)
    assert storage.read(entry.uri, entry.version) == names[0].encode()
    assert storage.stat(f"{cloud}/a b") is storage.stat(cloud) is None
    assert storage.list_files(f"{cloud}/a") == [] and storage.parent_of(cloud) == cloud

    storage.move(f"{cloud}/a b.txt", entry.uri)
    with pytest.raises(StorageError, match="changed while"):
        storage.read(entry.uri, entry.version)
    storage.delete([f"{cloud}/a b.txt", entry.uri])
    with pytest.raises(StorageError, match="does not exist"):
        storage.read(entry.uri)

    monkeypatch.setattr("pipeline.storage.remote.RemoteStore.IN_MEMORY_BYTES", 1000)
    storage.write(f"{cloud}/large.bin", data := os.urandom(9 << 20))
    with storage.open_seekable(storage.stat(f"{cloud}/large.bin")) as file:
        file.seek(5_000_000)
        assert file.read() == data[5_000_000:]


def test_input_output_and_model_may_all_be_there(detect, cloud, model):
    files = labelled_files([1, 2]) | {"s.tar": shard([3, 4]), "v.mp4": video()}
    source, out = put(f"{cloud}/in", files), f"{cloud}/out"
    put(cloud, {"m.safetensors": model.read_bytes(), "lists/l.csv": b"path,n\n../in/00001.png,01"})
    run = detect(source, out, model=f"{cloud}/m.safetensors")
    assert (run.tally.images, run.mean_ap()) == (8, 1)
    assert detect(f"{cloud}/lists/l.csv", out).tally.units == 0
    put(source, {"s.tar": shard([4, 5])})
    assert detect(source, out).tally.images == 1
    assert pipeline.forget(out, f"{source}/0*").images == 2
    assert len(Output(out).read("images")) == 6
    assert pipeline.export(out, f"{cloud}/export", format="coco").images == 6
    assert pipeline.pack(source, f"{cloud}/packed").images == 8


@pytest.mark.slow
def test_actors_reach_the_drivers_cloud(ray_cluster, cloud, model):
    put(cloud, {"in/s.tar": shard(range(3))})
    assert pipeline.detect(f"{cloud}/in", f"{cloud}/out", model=model).tally.images == 3


def test_faults_are_explained_without_their_secrets(azurite, monkeypatch):
    def connect(settings):
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", settings)

    [settings], box = azurite.environment.values(), azurite.new_bucket()
    connect(settings)
    with pytest.raises(StorageError, match="its bucket does not"):
        storage.list_files("az://no-such-box")
    connect(settings.replace("AccountKey=", "AccountKey=AAAA"))
    with pytest.raises(DeniedError, match="AZURE_STORAGE_CONNECTION_STRING"):
        storage.list_files(box)
    monkeypatch.setitem(pytest.importorskip("pipeline.storage.clouds").RETRY, "max_retries", 0)
    connect(f"BlobEndpoint=http://127.0.0.1:{free_port()}/a;SharedAccessSignature=sv=1&sig=secret")
    with pytest.raises(StorageError, match="Cannot read") as raised:
        storage.read(f"{box}/a.jpg")
    assert "secret" not in str(raised.value)
    with pytest.raises(UsageError, match="Keep keys out of az://"):
        storage.resolve(f"{box}/a.jpg?sv=1&sig=secret")
