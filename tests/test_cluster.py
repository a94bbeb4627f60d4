"""Jobs on a loopback cluster of a head and two workers, and how pools are sized."""

import os
import subprocess
import sys
import tempfile

import boto3
import psutil
import pytest
import ray

import pipeline
from pipeline.core.errors import LookonceError, UsageError
from pipeline.distributed import cluster as connection
from pipeline.distributed import shipping
from pipeline.distributed.pools import Capacity, labelling_pool, training_pool
from pipeline.workflows.promote import promote
from pipeline.yolov1.files import open_model_file
from tests.support.results import command, lasting, table
from tests.support.scenes import put, scene, shard, tar_bytes
from tests.support.servers import ROOT, Cluster, kill_tree, wait_until
from tests.support.sleeping import SleepingModel, detect_command


@pytest.fixture(scope="module")
def cluster(s3_server):
    with Cluster(**s3_server.environment) as started:
        started.add_node(), started.add_node()
        yield started


@pytest.mark.parametrize(
    ("cores", "workers", "units", "size", "threads", "cpus"),
    [
        ([2], None, 9, 1, 2, 2),
        ([1], None, 9, 1, 1, 1),
        ([2], 2, 9, 2, 1, 1),
        ([2], 5, 9, 5, 1, 0.333),
        ([16], None, 9, 4, 4, 4),
        ([16], None, 1, 1, 16, 16),
        ([16], 8, 2, 2, 8, 8),
    ],
)
def test_cpu_pools_fill_one_machine_and_always_fit(cores, workers, units, size, threads, cpus):
    pool = labelling_pool(Capacity(cores, 0, can_grow=False), "auto", workers, units)
    assert (pool.device, pool.size, pool.threads, pool.cpus) == ("cpu", size, threads, cpus)
    assert pool.grows_to is None


@pytest.mark.parametrize(
    ("cores", "gpus", "workers", "units", "size", "reserved", "grows_to"),
    [
        ([6, 3], 0, None, 90, 3, {"CPU": 3}, 90),
        ([1], 0, 8, 90, 1, {"CPU": 1}, 8),
        ([8], 0, 8, 90, 2, {"CPU": 4}, 8),
        ([8], 1, 8, 90, 2, {"GPU": 0.5}, 8),
        ([8], 1, None, 1, 1, {"GPU": 0.5}, 1),
        ([8, 8], 2, 2, 90, 2, {"GPU": 1}, 2),
    ],
)
def test_pools_on_a_cluster_grow_and_never_crowd(
    cores, gpus, workers, units, size, reserved, grows_to
):
    pool = labelling_pool(Capacity(cores, gpus, can_grow=True), "auto", workers, units)
    assert (pool.size, pool.reserved, pool.grows_to) == (size, reserved, grows_to)


def test_training_may_ask_a_cluster_for_more_than_is_up_but_not_one_machine():
    growing, fixed = (Capacity([1], 1, can_grow) for can_grow in (True, False))
    assert training_pool(growing, "auto", 4).size == 4
    assert training_pool(growing, "cpu", 4).reserved == {"CPU": 1}
    with pytest.raises(UsageError, match="this machine has 1"):
        training_pool(fixed, "auto", 4)


@pytest.fixture
def handed(monkeypatch):
    """Start an embedded Ray that is not there, and return what `ray.init` was given."""
    from ray._private.node import Node

    seen, start_api_server = {}, Node.start_api_server

    def init(address, **options):
        skips_probes = Node.start_api_server is not start_api_server
        seen.update(options, address=address, skips_probes=skips_probes, **os.environ)

    for name, stand_in in {"init": init, "is_initialized": bool, "shutdown": bool}.items():
        monkeypatch.setattr(connection.ray, name, stand_in)
    monkeypatch.setattr(connection, "_embedded", False)

    def start():
        with connection.connected():
            assert Node.start_api_server is start_api_server
        return seen

    return start


def test_an_embedded_ray_is_handed_what_keeps_it_quiet(handed, monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "1")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    given = handed()
    assert given["skips_probes"] and not given["include_dashboard"] and given["address"] == "local"
    assert given["RAY_USAGE_STATS_ENABLED"] == given["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"


def test_an_embedded_ray_that_cannot_start_says_so(handed, monkeypatch):
    def init(*_, **__):
        raise Exception("The current node timed out during startup. This could happen because")

    monkeypatch.setattr(connection.ray, "init", init)
    with pytest.raises(LookonceError, match=r"\(The current node timed out during startup\)"):
        handed()


@pytest.mark.parametrize(
    ("quota", "affinity", "cores", "store_mib"),
    [(None, 128, 128, 1024), (4, 128, 4, 256), (0.5, 128, 1, 256), (None, 3, 3, 256)],
)
def test_an_embedded_ray_keeps_within_a_4_gib_pod_on_128_cores(
    quota, affinity, cores, store_mib, handed, monkeypatch
):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _pid: range(affinity), raising=False)
    monkeypatch.setattr("ray._private.utils._get_docker_cpus", lambda: quota)
    monkeypatch.setattr("ray._private.utils.estimate_available_memory", lambda: 4 << 30)
    given = handed()
    assert (given["num_cpus"], given["object_store_memory"]) == (cores, store_mib << 20)


def test_an_embedded_run_leaves_nothing_behind_and_clears_up_after_a_killed_one(tmp_path):
    source = put(tmp_path / "in", {"a.tar": shard([0])})
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="t") as temporary:
        put(temporary, {"lookonce-killed/.ray-session": b"", "lookonce-mine/ray/notes": b""})
        environment = os.environ | {"TMPDIR": temporary, "PYTHONPATH": str(ROOT)}
        subprocess.run(detect_command(source, tmp_path / "out"), env=environment, check=True)
        assert os.listdir(temporary) == ["lookonce-mine"]
        alive = psutil.process_iter(["environ"])
        assert [p for p in alive if (p.info["environ"] or {}).get("TMPDIR") == temporary] == []


@pytest.mark.slow
def test_an_actor_that_is_stuck_in_exiting_does_not_outlive_an_embedded_ray():
    program = """if True:
        import os, threading, time, psutil, ray
        from pipeline.distributed.cluster import connected

        @ray.remote(max_concurrency=2)
        class Stuck:
            def start(self):
                threading.Thread(target=threading.Event().wait, daemon=False).start()
                return os.getpid()

        with connected():
            actor = Stuck.remote()
            process = psutil.Process(ray.get(actor.start.remote()))
            del actor
            time.sleep(3)
            assert process.is_running()
        _, alive = psutil.wait_procs([process], timeout=10)
        assert not alive or process.status() == psutil.STATUS_ZOMBIE or process.kill()
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_unit_that_kills_every_worker_is_given_up_and_spares_the_others(ray_cluster, tmp_path):
    files = {f"{n}.tar": shard([n]) for n in range(3)}
    put(tmp_path / "in", files | {"1.tar": tar_bytes({"a.png": scene(1).png() + b"FATAL"})})
    with pytest.raises(LookonceError, match=r"Workers kept dying on .*1\.tar"):
        pipeline.detect(tmp_path / "in", tmp_path / "out", model=SleepingModel())
    assert sorted(table(tmp_path / "out", "images").key) == ["00000.png", "00002.png"]


@pytest.mark.parametrize(
    ("token", "own_key", "used"),
    [(None, "role", "driver"), ("t", "role", "role"), ("t", None, "driver")],
)
def test_keys_stay_out_of_arguments_and_temporary_ones_yield_to_a_workers_own(
    token, own_key, used, ray_cluster, monkeypatch, tmp_path
):
    monkeypatch.setattr(connection, "_embedded", False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with monkeypatch.context() as driver:
        driver.setenv("AWS_ACCESS_KEY_ID", "driver")
        driver.setenv("AWS_SECRET_ACCESS_KEY", "the-secret")
        driver.setenv("AWS_SESSION_TOKEN", token or "")
        environment = shipping.DriverEnvironment.capture()
    assert b"the-secret" not in ray.cloudpickle.dumps(environment)
    if own_key:
        keys = f"[default]\naws_access_key_id={own_key}\naws_secret_access_key=x"
        put(tmp_path, {".aws/credentials": keys.encode()})
    shipping._has_own_credentials.cache_clear()
    environment.adopt()
    assert boto3.Session().get_credentials().access_key == used


def test_other_clouds_settings_reach_workers_but_not_the_drivers_files(ray_cluster, monkeypatch):
    monkeypatch.setattr(connection, "_embedded", False)
    monkeypatch.setattr(os, "environ", {"AZURE_STORAGE_KEY": "k", "GOOGLE_SERVICE_ACCOUNT": "/f"})
    environment = shipping.DriverEnvironment.capture()
    os.environ.clear()
    environment.adopt()
    assert os.environ == {"AZURE_STORAGE_KEY": "k"}


def test_files_of_several_chunks_arrive_whole(ray_cluster, monkeypatch, tmp_path):
    monkeypatch.setattr(connection, "_embedded", False)
    monkeypatch.setattr(shipping, "_CHUNK_BYTES", 1000)
    put(tmp_path, {"driver/models/weights": (weights := os.urandom(3500))})
    monkeypatch.setenv("LOOKONCE_CACHE", f"{tmp_path}/driver")
    files = shipping.ShippedFiles.of(["weights"])
    monkeypatch.setenv("LOOKONCE_CACHE", f"{tmp_path}/worker")
    files.arrive()
    assert (tmp_path / "worker/models/weights").read_bytes() == weights


def test_an_embedded_ray_lacks_the_process_that_probes(ray_cluster):
    started = ray._private.worker.global_worker.node.all_processes
    assert "raylet" in started and ray._private.ray_constants.PROCESS_TYPE_DASHBOARD not in started


def test_openvino_is_imported_without_its_analytics():
    from pipeline.detectors import quiet_openvino

    assert quiet_openvino.openvino.Core and sys.modules["openvino_telemetry"] is None


def test_an_uploaded_job_runs_and_refuses_a_folder_that_would_vanish(cluster, model, tmp_path):
    job = (
        "--working-dir=.",
        "--",
        "jobs/detect.py",
        put(tmp_path / "in", {"a.tar": shard(range(3))}),
    )
    done = cluster.submit(*job, tmp_path / "out", "--model", model)
    assert done.returncode == 0, done.stdout
    assert len(table(tmp_path / "out", "images")) == 3
    refused = cluster.submit(*job, "results", "--model", model)
    assert refused.returncode != 0 and "would vanish" in refused.stdout
    refused = cluster.submit(*job[:-1], "docs", tmp_path / "other", "--model", model)
    assert refused.returncode != 0 and "The INPUT docs is inside" in refused.stdout


def test_three_nights(cluster, bucket, model, worse_model, in_process, tmp_path):
    from tests.support.models import save_colour_model

    registry, output, val = f"{bucket}/models", f"{bucket}/labels", f"{bucket}/reference"
    settings = f"""
        [nightly]
        input = ["{bucket}/in"]
        output = "{output}"
        model = "{registry}"
        reference = "{val}"
    """
    put(bucket, {"lookonce.toml": settings.encode(), "reference/a.tar": shard(range(900, 960), 2)})

    def night(files):
        put(f"{bucket}/in", files)
        done = cluster.submit(
            "--", "jobs/nightly.py", "--config", f"{bucket}/lookonce.toml", cwd=tmp_path
        )
        assert done.returncode == 0, done.stdout
        assert table(output, "detections").verdict.notna().all()
        return lasting(output, "images")

    first = promote(registry, worse_model, val=val, target_precision=0.8)
    images = night({"a.tar": shard(range(10)), "b.tar": shard(range(10, 20))})
    assert len(images) == 20 and set(images.model) == {first.model}

    images = night({"b.tar": shard(range(20, 25)), "c.tar": shard(range(25, 30)), "bad.jpg": b"no"})
    assert sorted(images.key) == [f"{n:05}.png" for n in (*range(10), *range(20, 30))] + ["bad.jpg"]
    assert images.query("status == 'error'").key.tolist() == ["bad.jpg"]

    with pytest.raises(UsageError, match="was not promoted"):
        promote(registry, save_colour_model(tmp_path / "worst", (1, 0, 0)), val=val)
    second = promote(registry, model, val=val)
    images = night({"d.tar": shard(range(30, 35))})
    assert images.model.value_counts().to_dict() == {first.model: 21, open_model_file(model).id: 5}
    assert second.target_precision == 0.8
    assert "accept" in set(table(output, "detections").query("label == 'blue'").verdict)
    runs = table(output, "runs")
    assert runs.images.tolist() == [20, 11, 5] and runs.workers[2] == 1
    assert runs.reference_map[0] == runs.reference_map[1] < runs.reference_map[2]


def test_an_output_that_a_worker_cannot_see_is_refused(cluster, model, tmp_path):
    put(tmp_path, {"in/a.tar": shard([0]), "out/.keep": b""})
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("hiding a folder from the workers needs mount namespaces")
    own_disk = (
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs none {tmp_path}/out && exec "$@"',
        "sh",
    )
    arguments = command("detect", tmp_path / "in", tmp_path / "out", "--model", model)
    done = subprocess.run(
        [*own_disk, *arguments], env=cluster.environment, capture_output=True, text=True
    )
    assert done.returncode == 2 and "cannot see" in done.stderr


def test_cuda_waits_for_a_gpu_and_is_placed_on_it(cluster, model, tmp_path):
    """The GPU is only a logical one, so reaching it shows as torch's complaint about it."""
    import torch

    arguments = "detect", put(tmp_path / "in", {"a.tar": shard([0])}), tmp_path / "out"
    log = tmp_path / "log"
    with log.open("w") as file:
        driver = subprocess.Popen(
            command(*arguments, "--model", model, "--device", "cuda"),
            env=cluster.environment,
            stderr=file,
            cwd=ROOT,
        )
    try:
        wait_until(lambda: "No GPU is up yet" in log.read_text())
        cluster.add_node(gpus=1)
        driver.wait(120)
    finally:
        kill_tree(driver)
    assert table(tmp_path / "out", "runs").device.tolist() == ["cuda"]
    assert ("GPU that torch cannot use" in log.read_text()) != torch.cuda.is_available()
