"""Time and memory as the input grows, with a model so small that only the pipeline shows."""

import io
import tarfile
from pathlib import Path

from benchmarks.harness import Labelled, detect, lookonce, show
from tests.support.models import save_colour_model
from tests.support.scenes import scene


def write_shards(folder: Path, shards: int, images: int, padded_to: int = 0) -> Path:
    pictures = [scene(seed).png().ljust(padded_to, b"\0") for seed in range(50)]
    folder.mkdir()
    for shard in range(shards):
        with tarfile.open(folder / f"{shard:05}.tar", "w") as tar:
            for number in range(images):
                info = tarfile.TarInfo(f"{number}.png")
                info.size = len(data := pictures[number % len(pictures)])
                tar.addfile(info, io.BytesIO(data))
    return folder


def run(_photos: Path, scratch: Path) -> None:
    model = save_colour_model(scratch / "model")

    def measure(name: str, shards: int, images: int, padded_to: int = 0) -> Labelled:
        source = write_shards(scratch / name, shards, images, padded_to)
        result = detect(source, scratch / f"out {name}", "--model", model, "--workers", 2)
        memory = f"driver {result.timed.driver_mb:.0f} MB, actor {result.timed.actor_mb:.0f} MB"
        show(name, f"{result.rate:5.0f}/s, {result.timed.seconds:.1f} s in all, {memory}")
        return result

    few = measure("5,000 images", 10, 500)
    measure("50,000 images", 100, 500)
    small = measure("2 GB in 40 shards", 40, 500, 100_000)
    large = measure("2 GB in one shard", 1, 20_000, 100_000)
    show("one shard's rate, against 40", f"{large.rate / small.rate:.0%}")
    many = measure("2,010 shards of one image", 2010, 1)
    per_unit = (many.timed.driver_cpu_seconds - few.timed.driver_cpu_seconds) / 2000
    show("the driver's CPU time per unit", f"{1000 * per_unit:.1f} ms")

    for name in ("5,000 images", "50,000 images", "2 GB in one shard"):
        packed = lookonce("pack", scratch / name, scratch / f"packed {name}")
        show(f"pack, {name}", f"{packed.seconds:.1f} s, {packed.driver_mb:.0f} MB")
