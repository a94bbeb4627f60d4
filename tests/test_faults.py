"""Whatever dies, the tables end up as an undisturbed run's."""

import os
import random
import re
import signal
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pipeline import storage
from pipeline.core.errors import StorageError
from tests.conftest import require
from tests.support.results import assert_same_results, command, lasting, lookonce, table
from tests.support.scenes import labelled_files, put, scene, shard, tar_bytes
from tests.support.servers import ROOT, Cluster, free_port, kill_tree, wait_until
from tests.support.videos import video


@pytest.fixture
def unreliable_s3(monkeypatch):
    """Serves one object, after doing what each word of `faults` says to one request."""
    body, faults = bytes(range(256)) * 20_000, []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            fault = faults.pop(0) if faults else None
            rest = body[int(self.headers.get("Range", "bytes=0-")[6:-1]) :]
            self.send_response({"throttle": 503, "fail": 500}.get(fault, 200))
            rest = (
                b"<Error><Code>SlowDown</Code></Error>" if fault in ("throttle", "fail") else rest
            )
            self.send_header("Content-Length", str(len(rest)))
            self.send_header("ETag", '"same"')
            self.end_headers()
            self.wfile.write(rest[: len(rest) // 2] if fault == "cut" else rest)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "tests")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "tests")
        yield body, faults
        server.shutdown()


def test_throttling_errors_and_cut_streams_are_retried(unreliable_s3, monkeypatch):
    body, faults = unreliable_s3
    monkeypatch.setattr(time, "sleep", lambda _seconds: None)
    faults += ["throttle", "cut", "fail", "cut"]
    assert storage.read("s3://bucket/a") == body and not faults
    faults += ["cut"] * 99
    with pytest.raises(StorageError, match="s3://bucket/a"):
        storage.read("s3://bucket/a")


def test_an_outage_is_waited_out_for_longer_than_a_restart_takes(monkeypatch):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "tests")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "tests")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(StorageError, match="AWS_ENDPOINT_URL"):
        storage.read("s3://bucket/a")
    assert 20 < sum(pauses) < 45


def test_an_image_that_crashes_its_worker_becomes_an_error_row(model, tmp_path):
    put(tmp_path / "in", labelled_files(range(5)) | {"00002.png": scene(2).png() + b"CRASH"})
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests/support/crashing")}
    done = lookonce("detect", tmp_path / "in", tmp_path / "out", "--model", model, env=environment)
    assert done.returncode == 0, done.stderr
    images = table(tmp_path / "out", "images")
    assert images.status.tolist() == ["ok", "ok", "error", "ok", "ok"]
    assert "crashed its decoder twice" in images.error[2]


class Saboteur:
    """Runs `detect` again and again on one OUTPUT, with one fault after another."""

    def __init__(self, cluster, s3_server, arguments, output, seed):
        self.cluster, self.s3_server, self.arguments, self.output = (
            cluster,
            s3_server,
            arguments,
            output,
        )
        self.random, self.driver, self.others = random.Random(seed), None, []

    def start(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command(*self.arguments), env=self.cluster.environment, **quiet)

    def strike(self, fault):
        """Wait until work is under way, then strike. False if the work ended first."""
        self.driver = self.driver or self.start()
        before = self.markers()
        wait_until(lambda: self.markers() - before or self.driver.poll() is not None)
        time.sleep(self.random.uniform(0, 0.15))
        if self.driver.poll() is not None:
            return False
        return getattr(self, fault)() is not False

    def markers(self):
        """What workers have finished, and the files that the driver is about to swap in."""
        found = storage.list_files(f"{self.output}/_lookonce")
        return {e.uri for e in found if re.search(r"/done-|/staging/(swap/|.*json$)", e.uri)}

    def kill_driver(self, how=signal.SIGKILL):
        self.driver.send_signal(how)
        assert "Traceback" not in self.driver.communicate(timeout=60)[1]
        self.driver = None
        if not self.others and storage.list_files(f"{self.output}/images"):
            assert table(self.output, "images").image.is_unique

    def interrupt_driver(self):
        self.kill_driver(signal.SIGINT)

    def kill_driver_twice(self):
        """The second time at any moment of starting up and recovering."""
        self.kill_driver()
        self.driver = self.start()
        time.sleep(self.random.uniform(0.3, 3))
        self.kill_driver()

    def kill_actor(self):
        actors = self.cluster.processes_named("LabellingActor")
        return bool(actors) and self.random.choice(actors).kill()

    def kill_node(self):
        kill_tree(self.cluster.nodes.pop(self.random.randrange(1, 3)))
        self.cluster.add_node()

    def kill_node_for_good(self):
        kill_tree(self.cluster.nodes.pop())

    def restart_storage(self):
        self.s3_server.stop()
        self.s3_server.start()

    def overlap(self):
        self.others.append(self.start())

    def finish(self):
        """Runs that were not themselves killed must all succeed, with no further help."""
        for process in [self.driver or self.start(), *self.others]:
            _, errors = process.communicate(timeout=240)
            assert process.returncode == 0, errors


def mixed_input(small_shards, long_shards, large_shards):
    """Loose files, and shards of one slice, of three by their count, and of two by their size."""
    files = {f"{n}.tar": shard(range(8 * n, 8 * n + 8), 2) for n in range(small_shards)}
    few = [(scene(n, 2).png(), scene(n, 2).xml()) for n in range(16)]
    for number in range(long_shards):
        members = {f"{n}.png": few[n % 16][0] for n in range(2100)}
        members |= {f"{n}.xml": few[n % 16][1] for n in range(0, 2100, 25)}
        files[f"{number}-long.tar"] = tar_bytes(members)
    for number in range(large_shards):
        padded = {f"{n}.png": few[n][0] + bytes(5 << 20) for n in range(16)}
        files[f"{number}-large.tar"] = tar_bytes(padded)
    return files | labelled_files(range(9000, 9020)) | {"bad.png": b"no"}


def survive(faults, source, s3_server, bucket, models, detect, more_tables=(), **environment):
    """Deal every fault in turn, to runs that label a new OUTPUT and then relabel it."""
    for turn, model in enumerate(models):
        detect(source, f"{bucket}/calm-{turn}", model=model, fps=10)
    left = list(faults)
    with Cluster(**s3_server.environment, **environment) as cluster:
        cluster.add_node(), cluster.add_node()
        for number in range(3 * len(faults)):
            output, turn = f"{bucket}/out-{number // len(models)}", number % len(models)
            options = "--model", models[turn], "--relabel", "--fps", 10
            arguments = "detect", source, output, *options
            saboteur = Saboteur(cluster, s3_server, arguments, output, seed=number)
            while left and saboteur.strike(left[0]):
                print(f"{left.pop(0)}, at {time.strftime('%X')}", flush=True)
            saboteur.finish()
            assert_same_results(output, f"{bucket}/calm-{turn}")
            for name in more_tables:
                assert lasting(output, name).equals(lasting(f"{bucket}/calm-{turn}", name))
            if not left:
                return print(f"{len(faults)} faults over {number + 1} labellings")
    pytest.fail(f"the work always ended before {left[0]}")


def test_a_few_faults(s3_server, bucket, model, detect):
    faults = ["kill_driver", "overlap", "kill_actor", "interrupt_driver", "kill_node_for_good"]
    source = put(f"{bucket}/in", mixed_input(150, 1, 0))
    survive(faults, source, s3_server, bucket, [model], detect)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_hundred_faults(s3_server, bucket, model, worse_model, detect):
    require(s3_server.is_minio, "only MinIO keeps its objects through a restart")
    rarer = "kill_driver_twice interrupt_driver kill_node restart_storage overlap"
    faults = ["kill_driver"] * 30 + ["kill_actor"] * 20 + rarer.split() * 10
    random.Random(0).shuffle(faults)
    source = put(f"{bucket}/in", mixed_input(150, 4, 1))
    survive(faults, source, s3_server, bucket, [model, worse_model], detect, ["truths"])


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_faults_on_a_manifest_of_videos_and_shards_in_azure(
    s3_server, bucket, azurite, model, worse_model, detect, monkeypatch
):
    for name, value in azurite.environment.items():
        monkeypatch.setenv(name, value)
    files = mixed_input(30, 0, 0) | {"long.mp4": video(3000), "short.mp4": video(600)}
    listed = [name for name in files if not name.endswith(".xml")]
    rows = "".join(f"{name},0{number}\n" for number, name in enumerate(listed))
    source = put(azurite.new_bucket(), files | {"list.csv": f"path,camera\n{rows}".encode()})
    survive(
        ["kill_driver", "kill_actor", "kill_driver_twice", "overlap", "kill_node"] * 2,
        f"{source}/list.csv",
        s3_server,
        bucket,
        [model, worse_model],
        detect,
        ["frames", "inputs"],
        **azurite.environment,
    )
