"""Files from Ultralytics' own exporter. It is AGPL, so it runs only in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from pipeline.core.digest import content_hash, fingerprint
from tests.support.scenes import put

ROOT = Path(__file__).parents[2]
PEERS = Path(sys.prefix) / "peers"
PEER = PEERS / "ultralytics"
_TINY = (0.33, 0.125, 1024)  # depth, width and most channels
NANO = (0.5, 0.25, 1024)


def recipe(network, classes, scale=_TINY, weights="trained", **export):
    described = {"network": network, "classes": list(classes), "scale": list(scale)}
    return described | {"weights": weights, "export": export}


def peer_environment(scratch):
    """With its downloads, installs and analytics off."""
    settings = Path(scratch) / "Ultralytics"
    settings.mkdir(exist_ok=True)
    for font in ("Arial.ttf", "Arial.Unicode.ttf"):
        (settings / font).touch()
    return os.environ | {
        "PYTHONPATH": f"{ROOT}{os.pathsep}{PEER}",
        "YOLO_CONFIG_DIR": str(scratch),
        "YOLO_OFFLINE": "1",
        "YOLO_VERBOSE": "false",
        "YOLO_AUTOINSTALL": "false",
        "ORT_DISABLE_TELEMETRY": "1",
    }


def make_exports(recipes, photos):
    """A folder with each recipe's export, NAME.npz with its `predict`'s rows, and `photos/`.

    Each is kept beside the peer until its recipe, a photo, the peer or its script changes.
    """
    script = Path(__file__).with_name("ultralytics_peer.py")
    versions = sorted(path.name for path in PEER.glob("*.dist-info"))
    contents = map(content_hash, [script.read_bytes(), *photos.values()])
    folder = PEERS / "exports" / fingerprint(versions, *contents)
    (folder / "photos").mkdir(parents=True, exist_ok=True)

    def is_made(name):
        stamp = folder / f"{name}.json"
        return stamp.exists() and stamp.read_text() == json.dumps(recipes[name])

    with FileLock(folder / "lock"), tempfile.TemporaryDirectory(dir=PEERS) as scratch:
        if missing := {name: recipes[name] for name in recipes if not is_made(name)}:
            put(folder / "photos", photos)
            command = [sys.executable, "-m", f"tests.support.{script.stem}", folder]
            environment = peer_environment(scratch) | {"OMP_NUM_THREADS": "1"}  # or torch spins
            subprocess.run(
                [*command, json.dumps(missing)], cwd=scratch, env=environment, check=True
            )
    return folder
