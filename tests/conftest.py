"""Fixtures. Ray and boto3 are imported only inside them, so the GPU tests run without either."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")

# A shell starts background jobs with Ctrl-C ignored, and some tests interrupt a run.
signal.signal(signal.SIGINT, signal.default_int_handler)

FIRST_RELEASE = "b49d57c"


def require(present, reason):
    """Skip for want of something optional, except in CI, where nothing is optional."""
    if not present:
        (pytest.fail if os.environ.get("LOOKONCE_REQUIRE_DATA") == "1" else pytest.skip)(reason)


@pytest.fixture(scope="session", autouse=True)
def _private_settings(tmp_path_factory):
    """No test sees the developer's settings, cluster or cloud account, or fills their cache."""
    from pipeline.storage.cache import cache_folder

    cache = tmp_path_factory.mktemp("cache")
    (cache / "models").mkdir()
    for trunk in cache_folder("models").glob("trunk-*.safetensors"):
        (cache / "models" / trunk.name).symlink_to(trunk)
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            ours = name.startswith("LOOKONCE_") and "DATA" not in name
            if ours or name.startswith(("AWS_", "RAY_ADDRESS")):
                patch.delenv(name)
        patch.setenv("LOOKONCE_CACHE", str(cache))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
        yield
    shutil.rmtree(cache)


@pytest.fixture(scope="session")
def data():
    """Public labelled photos and scoring references. See docs/development.md."""
    folder = Path(os.environ.get("LOOKONCE_TEST_DATA", "test-data")).resolve()
    require(folder.is_dir(), "LOOKONCE_TEST_DATA does not name the public test data")
    return folder


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from tests.support.models import save_colour_model

    return save_colour_model(tmp_path_factory.mktemp("models") / "colours.safetensors")


@pytest.fixture(scope="session")
def worse_model(tmp_path_factory):
    from tests.support.models import save_colour_model

    return save_colour_model(tmp_path_factory.mktemp("models") / "no-blue.safetensors", (1, 1, 0))


@pytest.fixture(scope="session")
def ray_cluster():
    """One embedded Ray for the whole session."""
    from pipeline.distributed.cluster import connected

    with connected():
        yield


@pytest.fixture
def in_process(monkeypatch):
    """Do each run's tasks in this process, to save starting Ray where that is not at issue."""
    from tests.support.workers import label_in_process

    label_in_process(monkeypatch)


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """Runs Python source, with arguments, on the first release's own code. Returns its output."""
    folder, root = tmp_path_factory.mktemp("released"), Path(__file__).parents[1]
    code = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=root, capture_output=True)
    if code.returncode:
        pytest.skip(f"this is not a git clone that holds {FIRST_RELEASE}")
    subprocess.run(["tar", "-x"], input=code.stdout, cwd=folder, check=True)

    def run(program, *arguments):
        command = [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": str(folder)}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def detect(in_process, model, tmp_path):
    """`pipeline.detect` with the tiny model, from tmp_path/in to tmp_path/out unless told."""
    import pipeline

    def run(input=tmp_path / "in", output=tmp_path / "out", **options):
        return pipeline.detect(input, output, **{"model": model} | options)

    return run


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from tests.support.servers import S3Server

    server = S3Server(tmp_path_factory.mktemp("s3")).start()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    from tests.support.clouds import Azurite

    require(shutil.which("azurite-blob"), "Azurite is not installed")
    server = Azurite(tmp_path_factory.mktemp("azurite")).start()
    yield server
    server.stop()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return s3_server.new_bucket()


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    return str(tmp_path) if request.param == "disk" else request.getfixturevalue("bucket")


@pytest.fixture(scope="session")
def dev_output(ray_cluster, data, tmp_path_factory):
    """The 500 VOC photos, labelled once with default settings."""
    import pipeline

    output = tmp_path_factory.mktemp("dev")
    pipeline.detect(data / "voc/dev", output)
    return output


@pytest.fixture
def inputs(tmp_path):
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr("pipeline.inputs.shards.SLICE_IMAGES", 4)
    monkeypatch.setattr("pipeline.inputs.sources.GROUP_FILES", 4)
