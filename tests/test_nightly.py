"""The nightly job, the registry and the morning page."""

import json
import os
import shutil
import threading
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatch
from html import escape
from http.server import BaseHTTPRequestHandler, HTTPServer
from inspect import signature
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import pipeline
from pipeline import storage
from pipeline.cli.app import app
from pipeline.core.progress import Progress
from pipeline.report.accuracy import accuracy_of
from pipeline.report.page import write_report
from pipeline.results import Output
from pipeline.workflows.nightly import nightly
from pipeline.yolov1.spec import ModelCard
from pipeline.yolov1.weights import save_network
from tests.support.browser import chromium, tags_of
from tests.support.models import colour_network
from tests.support.picky_s3 import picky_s3, refusal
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
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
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


def test_the_text_says_what_failed_and_what_drifted(night, val, worse_model, tmp_path):
    night(reference=val)
    put(tmp_path / "in", {"<!channel> @here [a](b).tar": b"cut"})
    with webhook(202) as (address, received):
        run = night(reference=val, model=worse_model, webhook=address)
    [summary] = received
    text = summary["text"]
    assert "is cut short or damaged" in text and "The reference mAP fell from" in text
    assert "&lt;!channel&gt;" in text and not any(m in text for m in ("<", "@here", "]("))
    assert text.endswith(f"Report: {tmp_path}/out/reports/{run.id}.html")

    [attachment] = summary["attachments"]  # all that a Teams workflow reads
    assert summary["type"] == "message"
    assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
    lines = [block["inlines"][0]["text"] for block in attachment["content"]["body"]]
    assert lines[1:-1] == [f"Failed: {p}" for p in run.problems] + [f"Flagged: {run.flags[0]}"]


@pytest.mark.parametrize("step", ["label", "write_report", "_compare_with_recent"])
def test_an_unexpected_failure_reaches_the_webhook_without_secrets(
    step, night, monkeypatch, tmp_path
):
    def fail(*_arguments, **_options):
        raise KeyError(f"{address} s3://KEY:secret-key@b/a https://host/a?sig=secret-signature")

    log = Progress()
    log.say = (said := []).append
    monkeypatch.setattr(f"pipeline.workflows.nightly.{step}", fail)
    with webhook(200) as (address, received):
        run = night(webhook=address, progress=log)
    assert run.status == "failed" and "Failed: KeyError" in received[0]["text"]
    assert "Traceback" in said[0]
    runs = table(tmp_path / "out", "runs")
    assert runs.status.tolist() == ["failed"]
    pages = [page.read_text() for page in (tmp_path / "out").rglob("*.html")]
    assert "secret-" not in str([run.problems, received, said, runs.to_dict(), pages])


def test_an_interrupted_night_reaches_the_webhook(night, monkeypatch):
    def interrupted(*_arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("pipeline.workflows.nightly.label", interrupted)
    with webhook(200) as (address, received), pytest.raises(KeyboardInterrupt):
        night(webhook=address)
    assert "interrupted" in received[0]["text"]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("--input in --output s3://KEY:secret-key@b/out", "Keep keys out"),
        ("--input in --output out --min-score 2", "from 0 to 1"),
        ("--input in --output out --min-score high", "Invalid value for '--min-score'"),
        ("--input in --output out --class-names puppy", "NAME=CLASS"),
        ("--input in --output out --config gone.toml", "not a settings file"),
        ("--input in", "--output"),
    ],
)
@pytest.mark.parametrize("given", ["flag", "variable"])
def test_a_refused_night_reaches_the_webhook(given, arguments, reason, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with webhook(200) as (address, received):
        flags = [f"--webhook={address}"] if given == "flag" else []
        variables = {} if flags else {"LOOKONCE_WEBHOOK": address}
        result = CliRunner().invoke(app, ["nightly", *arguments.split(), *flags], env=variables)
    [summary] = received
    assert result.exit_code and summary["status"] == "failed" and reason in summary["text"]
    assert "secret-" not in str(summary) and not os.listdir()


@pytest.mark.parametrize(
    ("theirs", "typo"),
    [
        ("notes.txt", True),
        ("images/a.jpg", True),
        ("images/a.jpg", False),
        ("runs/detect/args.yaml", False),
        ("report.html", False),
    ],
)
def test_someone_elses_folder_is_left_as_it_was(theirs, typo, night, model, tmp_path):
    out = put(tmp_path / "out", {theirs: b"mine"})
    before = sorted(out.rglob("*"))
    with webhook(200) as (address, received):
        run = night(model=tmp_path / "typo" if typo else model, webhook=address)
    assert run.status == received[0]["status"] == "failed" and received[0]["report"] is None
    assert sorted(out.rglob("*")) == before and (out / theirs).read_bytes() == b"mine"


def test_a_quiet_night_needs_no_more_than_our_iam_policy(
    in_process, model, bucket, s3_server, monkeypatch
):
    policy = json.loads((Path(__file__).parents[1] / "infra/iam-policy.json").read_text())
    actions = {"GET": "Get", "HEAD": "Get", "PUT": "Put", "DELETE": "Delete", "POST": "Delete"}

    def enforce(request):
        url = urlsplit(request.path)
        key, query = unquote(url.path).lstrip("/").partition("/")[2], parse_qs(url.query)
        for rule in policy["Statement"]:
            if "list-type" in query and "s3:ListBucket" in rule["Action"]:
                allowed = rule["Condition"]["StringLike"]["s3:prefix"]
                if any(fnmatch(query.get("prefix", [""])[0], pattern) for pattern in allowed):
                    return None
            elif (
                "list-type" not in query and f"s3:{actions[request.method]}Object" in rule["Action"]
            ):
                name = f"arn:aws:s3:::my-bucket/{key or 'labels/'}"  # a bulk delete names no key
                if any(fnmatch(name, pattern) for pattern in rule["Resource"]):
                    return None
        return refusal(403, "AccessDenied")

    def night(input):
        with monkeypatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL", proxy.url)
            run = nightly([f"{bucket}/{input}"], f"{bucket}/labels", model=model)
        return run.status, run.tally.images

    put(bucket, {"incoming-archive/a.tar": shard(range(3)), "private/a.tar": b""})
    with picky_s3(s3_server.port) as proxy:
        proxy.answer = enforce
        assert night("incoming/") == ("ok", 0) and night("private/") == ("failed", 0)
        put(bucket, {"incoming/a.tar": shard(range(2))})
        assert night("incoming") == ("ok", 2)
        storage.delete([f"{bucket}/incoming/a.tar"])
        assert night("incoming/") == night("incoming") == ("ok", 0)


def test_nightly_takes_what_detect_takes():
    others = {"input", "relabel", "keep_existing", "dry_run"}
    taken = signature(nightly).parameters
    for name, parameter in signature(pipeline.detect).parameters.items():
        assert name in others or taken[name].default == parameter.default


def test_a_night_reports_on_a_parquet_shard_of_several_slices(night, tmp_path):
    photos = [scene(n).png() for n in range(22)] * 100
    pq.write_table(pa.table({"image": photos}), tmp_path / "in/a.parquet")
    assert night().status == "ok"
    assert (tmp_path / "out/report.html").read_text().count("data:image/jpeg") == 12


def test_a_rerun_does_not_wipe_a_warning(night, val, worse_model, tmp_path):
    put(tmp_path / "in", labelled_files(range(3)))
    night(reference=val)
    ordinary = (tmp_path / "out/report.html").read_text()
    flagged = night(reference=val, model=worse_model)
    assert night(reference=val, model=worse_model).status == "ok"
    kept = (tmp_path / f"out/reports/{flagged.id}.html").read_text()
    assert flagged.flags[0] in kept and kept.index("<img") < kept.index("<h2>Trends")
    assert ordinary.index("<img") > ordinary.index("<h2>Accuracy")
    latest = (tmp_path / "out/report.html").read_text()
    assert f'href="reports/{flagged.id}.html"' in latest and flagged.flags[0] in latest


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
    attack = '"><img src=x onerror=document.write(1)><i id=injected>{{7*7}}'
    network = colour_network()
    network.spec = replace(network.spec, classes=(attack, "green", "blue"))
    save_network(str(tmp_path / "m"), network, ModelCard(name="m"))
    labels = voc_xml([(escape(attack), [0, 0, 9, 9])])
    files = {f"{attack}.png": scene(1).png(), f"{attack}.xml": labels, f"{attack}bad.jpg": b""}
    detect(put(tmp_path / "in", files | labelled_files(range(3))), model=tmp_path / "m")

    shown = chromium(tmp_path / "c", "--dump-dom", write_report(tmp_path / "out"))
    tags = tags_of(shown)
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
