"""Jobs on Ray's real autoscaler, from zero nodes. GPUs are only logical."""

import subprocess
import time
from collections import Counter
from contextlib import contextmanager

import pytest

from pipeline.yolov1.files import open_model_file
from tests.support.results import command, table
from tests.support.scenes import put, scene, shard
from tests.support.servers import AutoscalingCluster, kill_tree, wait_until
from tests.support.sleeping import detect_command, width_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

#: Ray Data asks for spare room every 10 seconds, so a run must last longer to show that it did not.
LONG_ENOUGH_SECONDS = 22


class HeldRun:
    """A `detect` whose workers wait at a gate, so that the cluster can be looked at."""

    def __init__(self, folder, units):
        self.gate, self.output, self.units = folder / "gate", folder / "out", units
        self.gate.mkdir(parents=True)
        self.input = put(folder / "in", {f"{n}.tar": shard([n]) for n in range(units)})

    @contextmanager
    def on(self, cluster, **options):
        arguments = detect_command(self.input, self.output, 0.3, self.gate, **options)
        driver = subprocess.Popen(arguments, env=cluster.environment, stdout=subprocess.PIPE)
        self._processes = driver, *cluster.nodes
        try:
            yield self
            (self.gate / "open").touch()
            self.said = driver.communicate(timeout=300)[0].decode()
        finally:
            kill_tree(driver)
        assert driver.returncode == 0
        boxes = table(self.output, "detections").sort_values("image")
        order = sorted(range(self.units), key=lambda n: f"{n}.tar")
        assert boxes.x_max.tolist() == [width_of(scene(n).png()) for n in order]

    def await_workers(self, count):
        """Each worker's node, process and number of GPUs."""

        def arrived():
            assert all(process.poll() is None for process in self._processes)
            workers = [path.name.split("-") for path in self.gate.iterdir()]
            return len(workers) >= count and workers

        return wait_until(arrived, seconds=400, pause=0.5)


def test_detect_grows_to_three_cpu_nodes_and_replaces_one_that_is_killed(tmp_path):
    with AutoscalingCluster(most=3, cpu={"CPU": 1}) as cluster:
        with HeldRun(tmp_path, units=24).on(cluster) as run:
            nodes = {node for node, *_ in run.await_workers(3)}
            assert len(nodes) == 3 and nodes == set(cluster.workers())
            kill_tree(cluster.workers()[min(nodes)])
            assert len({node for node, *_ in run.await_workers(4)}) == 4
        assert "A worker was lost" in run.said
    assert table(run.output, "runs").workers.tolist() == [3]


def test_detect_rents_only_the_gpus_that_it_uses_and_lets_them_go(tmp_path):
    with AutoscalingCluster(most=5, idle_seconds=15, gpu={"CPU": 1, "GPU": 1}) as cluster:
        with HeldRun(tmp_path / "one", units=1).on(cluster) as run:
            run.await_workers(1)
            time.sleep(LONG_ENOUGH_SECONDS)
            assert len(cluster.workers()) == 1
        assert table(run.output, "runs").device.tolist() == ["cuda"]
        wait_until(lambda: not cluster.workers(), pause=1)

        with HeldRun(tmp_path / "many", units=60).on(cluster, device="cuda", workers=6) as run:
            workers = run.await_workers(6)
            time.sleep(LONG_ENOUGH_SECONDS)
            assert len(nodes := cluster.workers()) == 3
            assert Counter((node, gpus) for node, _, gpus in workers) == {
                (node, "1"): 2 for node in nodes
            }
        assert table(run.output, "runs").workers.tolist() == [6]


def test_train_starts_from_zero_nodes_and_gives_up_on_gpus_that_never_come(tmp_path):
    source = put(tmp_path / "in", {"a.tar": shard(range(40))})
    with AutoscalingCluster(most=3, version=1, cpu={"CPU": 1}) as cluster:

        def train(dest, *options, **settings):
            small = (
                "--architecture",
                "test_resnet",
                "--input-size",
                128,
                "--epochs",
                1,
                "--no-pretrained",
            )
            arguments = command("train", source, dest, "--workers", 2, *small, *options)
            environment = cluster.environment | settings
            with (log := dest.with_suffix(".log")).open("w") as file:
                status = subprocess.run(arguments, env=environment, stderr=file).returncode
            return status, log.read_text()

        status, said = train(tmp_path / "model")
        assert status == 0 and "2 cpu workers" in said, said
        assert len(cluster.workers()) == 2 and open_model_file(tmp_path / "model").spec.classes

        status, said = train(
            tmp_path / "never", "--device", "cuda", LOOKONCE_NODE_WAIT_MINUTES="0.05"
        )
        assert status == 1 and "Traceback" not in said
        assert "No GPU is up yet" in said and "Gave up waiting" in said
