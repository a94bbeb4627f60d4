"""How long the smallest jobs take, from command to exit."""

import os
from pathlib import Path
from statistics import median

from benchmarks.harness import Timed, lookonce, photos_in, show, timed
from pipeline.yolov1 import trunk
from tests.support.scenes import put


def run(photos: Path, scratch: Path) -> None:
    image = put(scratch / "in", {"a.jpg": photos_in(photos, 1)[0].data})
    lookonce("detect", image, scratch / "warm")
    bare_ray = "from pipeline.distributed.cluster import connected\nwith connected(): pass"
    downloaded = put(scratch / "trunk", {trunk.FILE_NAME: trunk.fetch_trunk().read_bytes()})

    def first_run(n: int) -> Timed:
        empty = {"LOOKONCE_CACHE": str(scratch / f"cache-{n}"), "LOOKONCE_TRUNK": str(downloaded)}
        command = "-m", "pipeline", "detect", image, scratch / f"first-{n}"
        return timed(*command, env=os.environ | empty)

    commands = {
        "lookonce --help": lambda _: lookonce("--help"),
        "one image": lambda n: lookonce("detect", image, scratch / str(n)),
        "  of which starting and stopping Ray": lambda _: timed("-c", bare_ray),
        "one image, on a machine's first run": first_run,
        "a rerun with nothing to do": lambda _: lookonce("detect", image, scratch / "warm"),
    }
    for name, command in commands.items():
        show(name, f"{median(command(n).seconds for n in range(3)):.2f} s")
