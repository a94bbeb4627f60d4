"""S3 and compatible stores, as they really answer."""

import base64
import hashlib
import io
import json
import random
import socket
import subprocess
import time
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import storage
from pipeline.core.errors import StorageError
from pipeline.core.limits import MIB
from pipeline.core.progress import SILENT
from pipeline.storage import ranged
from pipeline.storage.lease import exclusive
from tests.support.picky_s3 import picky_s3, refusal
from tests.support.scenes import scene
from tests.support.servers import ROOT, S3Server, free_port, kill_tree, wait_until
from tests.support.sleeping import detect_command


@pytest.fixture
def proxy(bucket, s3_server, monkeypatch):
    with picky_s3(s3_server.port) as started:
        monkeypatch.setenv("AWS_ENDPOINT_URL", started.url)
        yield started


@pytest.fixture
def clock(monkeypatch):
    """Pauses take no time, and move the clock instead."""
    now = [0.0]
    monkeypatch.setattr(time, "sleep", lambda seconds: now.append(now[-1] + seconds))
    monkeypatch.setattr(time, "monotonic", lambda: now[-1])
    return time.monotonic


def test_a_move_keeps_the_bytes_and_removes_the_source(bucket):
    from pipeline.storage.s3 import S3Store

    source, destination = f"{bucket}/staged/a #1?versionId=+é", f"{bucket}/night=1/a"
    storage.write(source, b"new"), storage.write(destination, b"old")
    S3Store().move(source, destination)
    assert storage.read(destination) == b"new" and storage.stat(source) is None
    with pytest.raises(StorageError, match="NoSuchKey"):
        S3Store().move(source, destination)
    assert storage.read(destination) == b"new"


def test_a_store_that_is_gone_is_waited_for_once_and_not_for_each_file(clock, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "tests")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "tests")
    connections, connect = [], socket.socket.connect
    monkeypatch.setattr(
        socket.socket, "connect", lambda *to: connections.append(to) or connect(*to)
    )
    for number in range(100):
        with pytest.raises(StorageError, match=f"{number}.jpg.*AWS_ENDPOINT_URL"):
            storage.read(f"s3://bucket/{number}.jpg")
    assert 30 < clock() < 45 and 10 < len(connections) < 30


@pytest.mark.slow
def test_a_run_over_loose_files_ends_soon_after_the_store_has_gone(tmp_path, monkeypatch):
    server, gate = S3Server(tmp_path / "s3").start(), tmp_path / "gate"
    gate.mkdir()
    for name, value in (server.environment | {"PYTHONPATH": str(ROOT)}).items():
        monkeypatch.setenv(name, value)
    try:
        bucket, picture = server.new_bucket(), scene(0).png()
        storage.write_many(f"{bucket}/in", ((f"{n}.png", picture) for n in range(1200)))
        arguments = detect_command(f"{bucket}/in", f"{bucket}/out", gate=gate)
        driver = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True)
        wait_until(lambda: any(gate.iterdir()) or driver.poll() is not None, seconds=200)
    finally:
        server.stop()
    try:
        (gate / "open").touch()
        _, said = driver.communicate(timeout=90)
    finally:
        kill_tree(driver)
    assert driver.returncode == 1 and "AWS_ENDPOINT_URL" in said and "Traceback" not in said


def test_each_outage_of_half_a_minute_is_waited_out(bucket, proxy, clock):
    storage.write(f"{bucket}/a", b"a")
    for _ in range(3):
        back = clock() + 30
        proxy.answer = lambda _, back=back: refusal(503, "SlowDown") if clock() < back else None
        assert storage.read(f"{bucket}/a") == b"a" and clock() >= back


def test_one_object_that_always_fails_spares_the_others(bucket, proxy, clock):
    storage.write(f"{bucket}/good", b"a")
    proxy.answer = lambda request: refusal(500, "InternalError") if "bad" in request.path else None
    for _ in range(3):
        with pytest.raises(StorageError, match="InternalError"):
            storage.read(f"{bucket}/bad")
    assert storage.read(f"{bucket}/good") == b"a"


def test_errors_keep_the_stores_words_and_give_the_right_advice(bucket, proxy):
    for status, code, message, advice in [
        (403, "InvalidObjectState", "Not valid for the object's storage class", "Restore it"),
        (400, "ExpiredToken", "The provided token has expired", "Renew your AWS credentials"),
        (403, "AccessDenied", "User: u is not authorized to perform: kms:Decrypt", "KMS key"),
        (400, "KMS.DisabledException", "The key is disabled", "KMS key is enabled"),
        (403, "AccessDenied", "Explicit deny in a service control policy", "AWS_REQUEST_PAYER"),
    ]:
        answer = refusal(status, code, message)
        proxy.answer = lambda _, answer=answer: answer
        for call in (storage.read, storage.stat):
            with pytest.raises(StorageError) as raised:
                call(f"{bucket}/a")
            assert f"{bucket}/a: {code} ({message})." in str(raised.value)
            assert advice in str(raised.value)


def test_every_write_carries_the_checksum_that_object_lock_asks_for(bucket, proxy, monkeypatch):
    monkeypatch.setattr("pipeline.storage.remote.RemoteStore.IN_MEMORY_BYTES", MIB)
    large = random.Random(0).randbytes(9 * MIB)
    storage.write(f"{bucket}/empty", b""), storage.write(f"{bucket}/large", large)
    sent = {r.headers["Content-MD5"] for r in proxy.requests if r.method == "PUT"}
    bodies = b"", large[: 8 * MIB], large[8 * MIB :]
    assert sent == {base64.b64encode(hashlib.md5(body).digest()).decode() for body in bodies}
    assert storage.read(f"{bucket}/large") == large


def test_a_store_that_refuses_to_delete_in_bulk(bucket, proxy):
    missing = refusal(400, "InvalidRequest", "Missing required header: Content-MD5")
    proxy.answer = lambda request: missing if request.method == "POST" else None
    with exclusive(bucket, SILENT):
        storage.write_many(bucket, [("a", b""), ("b", b"")])
        storage.delete([f"{bucket}/a", f"{bucket}/b", f"{bucket}/never-there"])
    assert storage.list_files(bucket) == []


def test_a_key_that_a_bulk_delete_left_is_tried_again(bucket, proxy):
    storage.write(f"{bucket}/a", b"")
    left = "<DeleteResult><Error><Key>a</Key><Code>InternalError</Code></Error></DeleteResult>"
    proxy.answer = lambda request: (200, left) if request.method == "POST" else None
    storage.delete([f"{bucket}/a", f"{bucket}/b"])
    assert storage.list_files(bucket) == []
    proxy.answer = lambda _: refusal(403, "AccessDenied")
    with pytest.raises(StorageError, match=f"Cannot delete {bucket}/a: AccessDenied"):
        storage.delete([f"{bucket}/a", f"{bucket}/b"])


@pytest.mark.parametrize("refused", ["GET", "HEAD"])
def test_stat_needs_either_a_head_request_or_a_listing(refused, bucket, proxy):
    storage.write_many(bucket, [("a", b"12"), ("ab", b""), ("b/c", b"")])
    listed = storage.list_files(bucket)[0]
    proxy.answer = lambda request: (
        refusal(403, "AccessDenied") if request.method == refused else None
    )
    assert storage.stat(f"{bucket}/a")[:3] == listed[:3]
    assert [storage.stat(bucket + name) for name in ("", "/b", "/aa")] == [None] * 3


def test_a_public_bucket_needs_no_credentials(bucket, proxy, monkeypatch, tmp_path):
    import boto3

    storage.write(f"{bucket}/a", b"a")
    name = bucket.removeprefix("s3://")
    anyone = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": ["s3:GetObject"],
        "Resource": [f"arn:aws:s3:::{name}/*"],
    }
    policy = json.dumps({"Version": "2012-10-17", "Statement": [anyone]})
    boto3.Session().client("s3").put_bucket_policy(Bucket=name, Policy=policy)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert storage.read(f"{bucket}/a") == b"a" and "Authorization" not in proxy.requests[-1].headers
    proxy.answer = lambda _: refusal(403, "AccessDenied")
    with pytest.raises(StorageError, match="No AWS credentials were found"):
        storage.write(f"{bucket}/b", b"")


def test_charges_are_accepted_only_on_request(bucket, proxy, monkeypatch):
    storage.write(f"{bucket}/a", b"a")
    assert "x-amz-request-payer" not in proxy.requests.pop().headers
    monkeypatch.setenv("AWS_REQUEST_PAYER", "requester")
    storage.list_files(bucket), storage.stat(f"{bucket}/a"), storage.read(f"{bucket}/a")
    assert [r.headers["x-amz-request-payer"] for r in proxy.requests] == ["requester"] * 3


def test_only_what_is_read_of_a_large_object_is_fetched(bucket, proxy, monkeypatch):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for number in range(60):
            zipped.writestr(str(number), bytes([number]) * 100_000)
    storage.write(uri := f"{bucket}/a.zip", buffer.getvalue())
    monkeypatch.setattr("pipeline.storage.remote.RemoteStore.IN_MEMORY_BYTES", MIB)
    with storage.open_seekable(storage.stat(uri)) as file:
        zipped = zipfile.ZipFile(file)
        assert zipped.read("25") == bytes([25]) * 100_000
        assert [r.headers["Range"] for r in proxy.requests if r.method == "GET"] == [
            f"bytes={5 * MIB}-{len(buffer.getvalue()) - 1}",
            f"bytes={2 * MIB}-{3 * MIB - 1}",
        ]
        storage.write(uri, b"another")
        with pytest.raises(StorageError, match="changed while it was being read"):
            zipped.read("0")


@given(st.lists(st.tuples(st.integers(0, 1100), st.integers(0, 400))))
def test_a_ranged_file_reads_as_its_object_and_fetches_nothing_twice(reads):
    whole, fetched = random.Random(0).randbytes(1003), []

    def fetch(file, start, end):
        fetched.extend(range(start, end))
        file.write(whole[start:end])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranged, "BLOCK_BYTES", 10)
        with io.BufferedReader(ranged.RangedFile(len(whole), fetch), 16) as file:
            for start, count in reads:
                file.seek(start)
                assert file.read(count) == whole[start : start + count]
    assert len(fetched) == len(set(fetched))
