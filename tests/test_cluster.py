"""Jobs on a loopback cluster of a head and two workers, and how pools are sized."""

import os
import subprocess

import pytest
import ray

from pipeline.core.errors import UsageError
from pipeline.distributed import cluster as connection
from pipeline.distributed.pools import Capacity, labelling_pool
from pipeline.workflows.promote import promote
from pipeline.yolov1.files import open_model_file
from tests.support.results import command, lasting, table
from tests.support.scenes import put, shard
from tests.support.servers import ROOT, Cluster, kill_tree, wait_until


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
        ([6, 3], None, 9, 3, 3, 3),
    ],
)
def test_cpu_pools_fill_the_cores_and_always_fit(cores, workers, units, size, threads, cpus):
    pool = labelling_pool(Capacity(cores, 0, 0, True), "auto", workers, units)
    assert (pool.device, pool.size, pool.threads, pool.cpus) == ("cpu", size, threads, cpus)


def test_auto_asks_for_gpus_that_are_not_up_yet(ray_cluster, monkeypatch):
    from ray._private import state
    from ray.core.generated.autoscaler_pb2 import ClusterConfig, NodeGroupConfig

    from pipeline.distributed.pools import measure_capacity

    group = NodeGroupConfig(resources={"CPU": 8, "GPU": 1}, max_count=4)
    monkeypatch.setattr(
        state.state, "get_cluster_config", lambda: ClusterConfig(node_group_configs=[group])
    )
    pool = labelling_pool(measure_capacity(), "auto", None, units=100)
    assert (pool.device, pool.size, pool.gpus) == ("cuda", 8, 0.5)


def test_an_embedded_ray_is_handed_what_keeps_it_quiet(monkeypatch):
    handed, start_api_server = {}, connection.Node.start_api_server

    def init(address, **options):
        skips_probes = connection.Node.start_api_server is not start_api_server
        handed.update(options, address=address, skips_probes=skips_probes, **os.environ)

    for name, stand_in in {"init": init, "is_initialized": bool, "shutdown": bool}.items():
        monkeypatch.setattr(connection.ray, name, stand_in)
    monkeypatch.setattr(connection, "_embedded", False)
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "1")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    with connection.connected():
        assert connection.Node.start_api_server is start_api_server
    assert (
        handed["skips_probes"] and not handed["include_dashboard"] and handed["address"] == "local"
    )
    assert handed["RAY_USAGE_STATS_ENABLED"] == handed["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"


def test_an_embedded_ray_lacks_the_process_that_probes(ray_cluster):
    started = ray._private.worker.global_worker.node.all_processes
    assert "raylet" in started and ray._private.ray_constants.PROCESS_TYPE_DASHBOARD not in started


def test_openvino_is_imported_without_its_analytics():
    import sys

    from pipeline.detectors import quiet_openvino

    assert quiet_openvino.openvino.Core and sys.modules["openvino_telemetry"] is None


def test_an_uploaded_job_runs_and_refuses_an_output_that_would_vanish(cluster, model, tmp_path):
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
    assert runs.images.tolist() == [20, 11, 5] and runs.workers.tolist() == [2, 2, 1]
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
