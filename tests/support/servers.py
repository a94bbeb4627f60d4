"""Real servers on loopback: S3, and a Ray cluster of several nodes."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]
NODE_ADDRESS = "127.0.0.2"  # Ray would take 127.0.0.1 to mean the machine's outside address
_NOTHING_TO_DO = (
    "cluster_synced_files",
    "initialization_commands",
    "setup_commands",
    "head_setup_commands",
    "worker_setup_commands",
    "head_start_ray_commands",
    "worker_start_ray_commands",
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=120, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return result


def listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for victim in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                victim.send_signal(signal.SIGKILL)
    if isinstance(process, subprocess.Popen):  # another's child stays a zombie until it is reaped
        process.wait()


class S3Server:
    """MinIO where it is installed, else moto."""

    def __init__(self, folder):
        self.port, self.folder, self.is_minio = free_port(), folder, bool(shutil.which("minio"))
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "tests",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def start(self):
        minio = ["minio", "server", self.folder, "--address", f"127.0.0.1:{self.port}"]
        moto = [BIN / "moto_server", "-H", "127.0.0.1", "-p", str(self.port)]
        settings = {
            "MINIO_ROOT_USER": self.environment["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.environment["AWS_SECRET_ACCESS_KEY"],
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
        }
        self.process = subprocess.Popen(
            minio if self.is_minio else moto,
            env=os.environ | settings,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_until(lambda: listening(self.port))
        return self

    def stop(self):
        kill_tree(self.process)

    def new_bucket(self):
        import boto3

        name = f"bucket-{secrets.token_hex(4)}"
        keys = {key.lower(): value for key, value in self.environment.items() if "ACCESS" in key}
        endpoint = self.environment["AWS_ENDPOINT_URL"]
        boto3.client("s3", "us-east-1", endpoint_url=endpoint, **keys).create_bucket(Bucket=name)
        return f"s3://{name}"


class Cluster:
    """A head with a dashboard, and workers that come and go. Drivers join it as subprocesses."""

    def __init__(self, **environment):
        self.home = Path(tempfile.mkdtemp(prefix="ray"))  # short, for the sockets in it
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        self.port, self.dashboard, self.nodes = free_port(), free_port(), []
        self.environment = (
            os.environ
            | environment
            | {
                "HOME": str(self.home),
                "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN": secrets.token_hex(32),
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
                "RAY_health_check_period_ms": "1000",
                "RAY_ADDRESS": f"{NODE_ADDRESS}:{self.port}",
            }
        )

    def __enter__(self):
        ports = f"--port={self.port}", f"--dashboard-port={self.dashboard}"
        others = f"--ray-client-server-port={free_port()}", f"--temp-dir={self.home}"
        self._start("--head", "--num-cpus=0", *ports, *others)
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            kill_tree(node)
        shutil.rmtree(self.home, ignore_errors=True)

    def add_node(self, gpus=0, wrapper=()):
        return self._start(
            f"--address={NODE_ADDRESS}:{self.port}",
            "--num-cpus=1",
            f"--num-gpus={gpus}",
            wrapper=wrapper,
        )

    def _start(self, *options, wrapper=()):
        log = self.home / f"node-{len(self.nodes)}.log"
        shared = (
            "--block",
            f"--node-ip-address={NODE_ADDRESS}",
            "--object-store-memory=400000000",
            f"--dashboard-agent-listen-port={free_port()}",
        )
        ports = "--min-worker-port=0", "--max-worker-port=0"
        with log.open("w") as file:
            node = subprocess.Popen(
                [*wrapper, BIN / "ray", "start", *options, *shared, *ports],
                env=self.environment | {"PYTHONUNBUFFERED": "1"},
                cwd=ROOT,
                stdout=file,
                stderr=file,
            )
        self.nodes.append(node)
        try:
            wait_until(lambda: "block forever" in log.read_text() or node.poll() is not None)
            assert node.poll() is None, log.read_text()
        except BaseException:
            self.__exit__()  # `with` would not, if this is the head
            raise
        return node

    def submit(self, *arguments, cwd=ROOT):
        address = {"RAY_ADDRESS": f"http://127.0.0.1:{self.dashboard}"}
        return subprocess.run(
            [BIN / "ray", "job", "submit", *map(str, arguments)],
            env=self.environment | address,
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def processes_named(self, text):
        found = []
        for node in self.nodes:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(node.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        found += [child] if text in " ".join(child.cmdline()) else []
        return found


class AutoscalingCluster(Cluster):
    """Ray's real autoscaler over a head with no cores. Its "cloud" is processes on this machine."""

    def __init__(self, most, idle_seconds=600, version=2, **node_types):
        head = "f" * 51 + "00000"  # the id that Ray's stand-in provider expects
        super().__init__(
            PYTHONPATH=str(ROOT),
            RAY_FAKE_CLUSTER="1",
            AUTOSCALER_UPDATE_INTERVAL_S="1",
            RAY_enable_autoscaler_v2=str(int(version == 2)),  # as `ray up` and KubeRay set it
        )
        self.environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # its nodes stay on loopback
        self._as_head = (
            "env",
            f"RAY_CLOUD_INSTANCE_ID={head}",
            f"RAY_OVERRIDE_NODE_ID_FOR_TESTING={head}",
        )
        types = {"ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}}
        for name, resources in node_types.items():
            resources = resources | {"object_store_memory": 100_000_000}
            types[name] = {"resources": resources, "node_config": {}, "max_workers": most}
        config = {
            "cluster_name": "tests",
            "max_workers": most,
            "idle_timeout_minutes": idle_seconds / 60,
            "provider": {
                "type": "external",
                "module": "tests.support.cloud.LocalCloud",
                "gcs_address": self.environment["RAY_ADDRESS"],
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
            },
            "head_node_type": "ray.head.default",
            "available_node_types": types,
            "upscaling_speed": 1.0,
            "file_mounts_sync_continuously": False,
            **{name: {} for name in ("auth", "docker", "file_mounts")},
            **{name: [] for name in _NOTHING_TO_DO},
        }
        (self.home / "autoscaling.yaml").write_text(json.dumps(config))

    def __enter__(self):
        self._start(
            "--head",
            "--num-cpus=0",
            "--include-dashboard=false",
            f"--port={self.port}",
            f"--ray-client-server-port={free_port()}",
            f"--temp-dir={self.home}",
            f"--autoscaling-config={self.home}/autoscaling.yaml",
            wrapper=self._as_head,
        )
        return self

    def workers(self):
        """The raylet of each node that is up, by node id, leaving out the head's."""
        raylets = {}
        for process in self.processes_named("raylet/raylet "):
            with suppress(psutil.NoSuchProcess):
                raylets[process.environ().get("RAY_CLOUD_INSTANCE_ID")] = process
        return {node: raylet for node, raylet in raylets.items() if not node.endswith("00000")}
