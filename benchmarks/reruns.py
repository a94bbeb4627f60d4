"""The driver's time and memory on many loose files, and on small changes to a large OUTPUT."""

from pathlib import Path

from benchmarks.harness import lookonce, show
from pipeline import storage
from tests.support.models import save_colour_model
from tests.support.scenes import labelled_files, put, scene

LOOSE_FILES, LABELLED_IMAGES = 200_000, 50_000


def run(_photos: Path, scratch: Path) -> None:
    model = save_colour_model(scratch / "model")
    scenes = [(shown.png(), shown.xml()) for shown in (scene(n, 2) for n in range(500))]

    def measure(name: str, folder: str) -> None:
        done = lookonce("detect", scratch / folder, scratch / f"{folder}-out", "--model", model)
        show(name, f"{done.seconds:.1f} s, driver {done.driver_mb:.0f} MB")

    def files(count: int, with_labels: bool):
        for n in range(count):
            png, xml = scenes[n % len(scenes)]
            yield f"{n // 1000:03}/{n}.png", png + n.to_bytes(4)  # each with its own hash
            if with_labels:
                yield f"{n // 1000:03}/{n}.xml", xml

    storage.write_many(str(scratch / "loose"), files(LOOSE_FILES, with_labels=False))
    measure(f"{LOOSE_FILES:,} loose files", "loose")
    measure("  again, with nothing new", "loose")

    storage.write_many(str(scratch / "labelled"), files(LABELLED_IMAGES, with_labels=True))
    measure(f"{LABELLED_IMAGES:,} labelled loose images", "labelled")
    put(scratch / "labelled", labelled_files([0]))
    measure("  one new labelled image", "labelled")
    put(scratch / "labelled", {"000/7.xml": scene(8).xml()})
    measure("  one corrected label", "labelled")
