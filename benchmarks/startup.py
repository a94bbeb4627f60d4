"""How long the smallest jobs take, from command to exit."""

from pathlib import Path
from statistics import median

from benchmarks.harness import lookonce, photos_in, show, timed
from tests.support.scenes import put


def run(photos: Path, scratch: Path) -> None:
    image = put(scratch / "in", {"a.jpg": photos_in(photos, 1)[0].data})
    lookonce("detect", image, scratch / "warm")
    bare_ray = "from pipeline.distributed.cluster import connected\nwith connected(): pass"
    commands = {
        "lookonce --help": lambda _: lookonce("--help"),
        "one image": lambda n: lookonce("detect", image, scratch / str(n)),
        "  of which starting and stopping Ray": lambda _: timed("-c", bare_ray),
        "a rerun with nothing to do": lambda _: lookonce("detect", image, scratch / "warm"),
    }
    for name, command in commands.items():
        show(name, f"{median(command(n).seconds for n in range(3)):.2f} s")
