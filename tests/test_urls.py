"""Manifests of URLs. Every request goes to the test's own server."""

import socket
import ssl
import subprocess
import tarfile
import threading
import time

import pytest

import pipeline
from pipeline.core.errors import ImageError, StorageError
from pipeline.storage import web
from pipeline.storage.addresses import url_name
from pipeline.workflows.detect import UnfinishedError
from tests.support.results import table
from tests.support.scenes import put, scene
from tests.support.web import website


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr(web, "FIRST_PAUSE", 0)
    with website({f"/{n}.png": scene(n).png() for n in range(8)}) as served:
        yield served


def listed(folder, site, *paths):
    lines = "".join(f"{site.address}{path}\n" for path in paths)
    return put(folder, {"urls.csv": f"url\n{lines}".encode()}) / "urls.csv"


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("HTTP://me:pw@Host/A.jpg#top", "http://host/A.jpg"),
        ("https://h/get?id=5&size=big", "https://h/get?id=5&size=big"),
        ("https://h/a?X-Amz-Date=1&versionId=2&X-Amz-Signature=3", "https://h/a?versionId=2"),
        ("https://h/a?sv=1&se=2&sp=r&sr=b&sig=3", "https://h/a"),
        ("https://h/a?Expires=1&Key-Pair-Id=2&Signature=3", "https://h/a"),
        ("https://h/a.jpg?alt=media&token=3", "https://h/a.jpg?alt=media"),
        ("https://h/a?se=2", "https://h/a?se=2"),
    ],
)
def test_a_urls_name_has_no_secret(url, name):
    assert url_name(url) == name


def test_a_token_that_may_name_the_image_still_tells_two_apart():
    first, second = (url_name(f"https://h/get?token=secret{n}") for n in (1, 2))
    assert first != second and "secret" not in first + second


def test_signed_urls_are_fetched_once_and_their_signatures_are_kept_nowhere(
    detect, site, inputs, out
):
    site.pages |= {"/moved": "/1.png", "/locked.png": 403}
    paths = [f"{path}?X-Amz-Signature=secret" for path in ("/0.png", "/moved", "/locked.png")]
    with pytest.raises(UnfinishedError, match=r"locked\.png .* 403") as raised:
        detect(listed(inputs, site, *paths))
    assert paths[0] in site.asked and "secret" not in str(raised.value)
    assert sorted(table(out, "images")["key"]) == ["0.png", "moved"]
    assert not any("secret" in table(out, t).to_csv() for t in ("images", "inputs", "runs"))
    assert not any(b"secret" in file.read_bytes() for file in out.rglob("*.json"))

    site.asked.clear()
    detect(listed(inputs, site, "/0.png?X-Amz-Signature=new", "/2.png"))
    assert site.asked == ["/2.png"]
    assert pipeline.export(out, out.parent / "export", format="voc").images == 3
    assert pipeline.forget(out, f"{site.address}/*.png").images == 2


def test_a_404_is_a_row_and_a_servers_fault_is_not(detect, site, inputs, out, worse_model):
    site.pages["/busy.png"] = 503
    path = listed(inputs, site, "/0.png", "/gone.png", "/busy.png")
    with pytest.raises(UnfinishedError, match="503"):
        detect(path)
    assert site.asked.count("/busy.png") == 3
    assert table(out, "images")["error"].dropna().tolist() == ["missing: the server answered 404"]
    site.pages |= dict.fromkeys(["/busy.png", "/gone.png"], scene(9).png())
    assert detect(path).tally.images == 1
    assert detect(path, retry_errors=True).tally.images == 1

    del site.pages["/0.png"]
    assert detect(path, model=worse_model, relabel=True).tally.images == 2
    assert table(out, "images")["status"].tolist() == ["ok"] * 3


def test_pack_downloads_what_is_there(site, inputs, tmp_path):
    packed = pipeline.pack(listed(inputs, site, "/0.png", "/gone.png", "/1.png"), tmp_path / "p")
    assert packed.remarks == {"an image whose download failed was left out": 1}
    with tarfile.open(*packed.shards) as tar:
        assert [tar.extractfile(m).read() for m in tar] == [scene(0).png(), scene(1).png()]


def test_urls_are_fetched_side_by_side(detect, site, inputs):
    together = threading.Barrier(8, timeout=30)

    def once_all_have_come(request):
        together.wait()
        request.path = "/0.png"
        request.do_GET()

    site.pages["/wait"] = once_all_have_come
    assert detect(listed(inputs, site, *(f"/wait?{n}" for n in range(8)))).tally.images == 8


def test_limits(site, monkeypatch):
    def endless(pause, size, stated=None):
        def send(request):
            request.send_response(200)
            if stated:
                request.send_header("Content-Length", stated)
            request.end_headers()
            request.close_connection = True
            for _ in range(3 if stated else 10**6):
                request.wfile.write(bytes(size))
                time.sleep(pause)

        return send

    site.pages |= {"/loop": "/loop", "/file": "file:///a.png", "/cut": endless(0, 9, 99)}
    site.pages |= {"/large": endless(0, 4096), "/slow": endless(0.01, 1)}
    monkeypatch.setattr(web, "MAX_DOWNLOAD_BYTES", 10_000)
    for path, says in {"/loop": "more than 5", "/file": "not http", "/large": "larger"}.items():
        with pytest.raises(ImageError, match=says):
            web.download(site.address + path, path)
    assert site.asked.count("/loop") == 6
    monkeypatch.setattr(web, "MAX_SECONDS", 0.05)
    for path in ("/slow", "/cut"):
        with pytest.raises(StorageError):
            web.download(site.address + path, path)


@pytest.mark.parametrize("address", ["169.254.7.7", "fe80::7", "::ffff:169.254.7.7"])
def test_no_link_local_address_is_handed_to_the_library(site, monkeypatch, address):
    resolve, pools, handed = socket.getaddrinfo, web._pools(), []

    class OnlyLoopback:
        def connection_from_host(self, host, *others):
            handed.append(host)
            assert host == "127.0.0.1"
            return pools.connection_from_host(host, *others)

    def answer(host, port, *others, **options):
        if host == "127.0.0.1":
            return resolve(host, port, *others, **options)
        return [(0, 0, 0, "", (found, 0)) for found in ("127.0.0.1", address)]

    monkeypatch.setattr(web, "_pools", OnlyLoopback)
    monkeypatch.setattr(socket, "getaddrinfo", answer)
    site.pages["/moved"] = "http://inside.test/a.png"
    for url in ("http://inside.test/a.png", f"{site.address}/moved"):
        with pytest.raises(ImageError, match="link-local"):
            web.download(url, url)
    assert handed == ["127.0.0.1"]


def test_https_checks_the_certificate_against_the_hosts_name(tmp_path, monkeypatch):
    pem = tmp_path / "site.pem"
    make = (
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=a -addext subjectAltName=DNS:localhost"
    )
    subprocess.run([*make.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    monkeypatch.setattr(web, "FIRST_PAUSE", 0)
    with website({"/a": b"picture"}, tls=tls) as site:
        assert web.download(f"https://localhost:{site.server_port}/a", "a") == b"picture"
        with pytest.raises(StorageError, match="SSL"):
            web.download(f"https://127.0.0.1:{site.server_port}/a", "a")
