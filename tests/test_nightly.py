"""The nightly job, the registry and the morning page."""

import json
import os
import shutil
import subprocess
import threading
from contextlib import contextmanager
from dataclasses import replace
from html import escape
from html.parser import HTMLParser
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from pipeline.report.accuracy import accuracy_of
from pipeline.report.page import write_report
from pipeline.results import Output
from pipeline.workflows.nightly import nightly
from pipeline.yolov1.spec import ModelCard
from pipeline.yolov1.weights import save_network
from tests.conftest import require
from tests.support.models import colour_network
from tests.support.results import table
from tests.support.scenes import labelled_files, put, scene, shard, voc_xml


@pytest.fixture
def val(tmp_path):
    return put(tmp_path / "val", {"a.tar": shard(range(1000, 1040), 2)})


@pytest.fixture
def night(in_process, model, tmp_path):
    (tmp_path / "in").mkdir()
    return lambda **options: nightly(
        [tmp_path / "in"], tmp_path / "out", **{"model": model} | options
    )


@contextmanager
def webhook(status):
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(status)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/secret-token", received
        server.shutdown()


def test_quiet_and_ordinary_nights_succeed_and_a_burst_of_errors_is_flagged(night, tmp_path):
    assert night().status == "ok"
    for start in (0, 100, 200):
        put(tmp_path / "in", {f"{start}.tar": shard(range(start, start + 100))})
        assert night().status == "ok"
    put(tmp_path / "in", labelled_files(range(300, 392)) | {f"{n}.jpg": b"" for n in range(8)})
    assert night().flags == ["The share of unreadable images went from 0.0% to 8.0%."]
    assert table(tmp_path / "out", "runs").status.tolist() == ["ok"] * 4 + ["flagged"]
    assert "went from 0.0% to 8.0%" in (tmp_path / "out/report.html").read_text()


def test_a_fall_on_the_reference_set_is_flagged(night, val, worse_model):
    assert night(reference=val).reference_map > 0.9
    assert "reference mAP fell" in night(reference=val, model=worse_model).flags[0]


def test_a_failed_night_still_reports_and_notifies(night, tmp_path):
    with webhook(200) as (address, received):
        run = night(model=tmp_path / "typo", webhook=address)
    assert received[0]["status"] == "failed" and received[0]["problems"] == run.problems
    assert "no model at" in (tmp_path / "out/report.html").read_text()


def test_a_mistyped_input_is_not_a_quiet_night(in_process, model, tmp_path):
    assert (
        "does not exist" in nightly([tmp_path / "typo"], tmp_path / "out", model=model).problems[0]
    )


def test_a_broken_webhook_fails_the_night_without_leaking_its_address(night, tmp_path):
    with webhook(500) as (address, _):
        assert "(500)" in night(webhook=address).problems[0]
    assert "secret-token" not in table(tmp_path / "out", "runs").to_json(date_format="iso")


@pytest.mark.slow
def test_a_changed_collection_of_real_photos_is_flagged(night, data, tmp_path):
    for path in sorted((data / "voc/dev").iterdir()):
        shutil.copy(path, tmp_path / "in")
        assert night(model="voc-fast").status == "ok"
    shutil.copy(data / "bccd.tar", tmp_path / "in")
    flags = night(model="voc-fast").flags
    print(flags)
    assert any("person" in flag for flag in flags)


def test_names_stay_text_in_a_browser(detect, tmp_path):
    chromium = shutil.which("chromium")
    require(chromium, "chromium is not installed")
    attack = '"><img src=x onerror=document.write(1)><i id=injected>{{7*7}}'
    network = colour_network()
    network.spec = replace(network.spec, classes=(attack, "green", "blue"))
    save_network(str(tmp_path / "m"), network, ModelCard(name="m"))
    labels = voc_xml([(escape(attack), [0, 0, 9, 9])])
    files = {f"{attack}.png": scene(1).png(), f"{attack}.xml": labels, f"{attack}bad.jpg": b""}
    detect(put(tmp_path / "in", files | labelled_files(range(3))), model=tmp_path / "m")

    quiet = "--headless --disable-gpu --disable-background-networking --disable-component-update"
    flags = [
        *quiet.split(),
        *["--no-sandbox"] * (os.geteuid() == 0),
        f"--user-data-dir={tmp_path}/c",
    ]
    page = write_report(tmp_path / "out")
    shown = subprocess.run(
        [chromium, *flags, "--dump-dom", page], capture_output=True, text=True
    ).stdout
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(shown)
    assert "i" not in dict(tags) and shown.count("{{7*7}}") > 5
    sources = [attributes["src"] for _, attributes in tags if "src" in attributes]
    assert len(sources) >= 4 and all(source.startswith("data:image/jpeg") for source in sources)
    for heading in (
        "went well",
        "Accuracy",
        "Error types",
        "Confusion",
        "Worst mistakes",
        "Failed files",
    ):
        assert heading in shown


def test_the_pages_error_counts_follow_min_score(detect, tmp_path):
    run = detect(put(tmp_path / "in", labelled_files(range(20), 3)), min_score=0.6)
    outcomes = accuracy_of(Output(run.output), run.model).outcomes
    assert outcomes["correct"] + outcomes["missed"] == 60 and outcomes["missed"] > 0
    assert sum(outcomes.values()) - outcomes["missed"] == len(table(run.output, "detections"))


def test_the_page_needs_neither_labels_nor_the_inputs(detect, tmp_path):
    detect(put(tmp_path / "in", {"a.png": scene(0).png()}))
    shutil.rmtree(tmp_path / "in")
    write_report(tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text()
    assert "Boxes per class" in page and "Accuracy" not in page
