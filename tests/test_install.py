"""Installed away from the checkout, the command still has all it needs."""

import os
import subprocess
import sys

import pytest
import skimage.data
from PIL import Image

from tests.support.results import table
from tests.support.scenes import encoded, put
from tests.support.servers import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_labels_a_photo(source, tmp_path):
    """The dependencies are this environment's, since tests have no network."""
    pip = [sys.executable, "-m", "pip"]
    offline = "--no-deps", "--no-build-isolation", "--no-index"
    requirement = f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", *offline, "-w", tmp_path, requirement], check=True)
        [requirement] = tmp_path.glob("*.whl")
    subprocess.run(
        [*pip, "install", *offline, "--target", tmp_path / "site", requirement], check=True
    )

    put(tmp_path, {"cat.png": encoded(Image.fromarray(skimage.data.chelsea()))})
    here = {
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        "check": True,
    }
    where = subprocess.run(
        [sys.executable, "-c", "import pipeline; print(pipeline)"], capture_output=True, **here
    )
    assert str(tmp_path / "site") in where.stdout.decode()
    subprocess.run([tmp_path / "site/bin/lookonce", "detect", "cat.png", "out"], **here)
    subprocess.run([tmp_path / "site/bin/lookonce", "report", "out"], **here)
    assert table(tmp_path / "out", "detections").label[0] == "cat"
