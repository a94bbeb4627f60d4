"""`coco` beside `voc`, and how long `load_detector` takes to give its first boxes."""

from pathlib import Path

from benchmarks.harness import detect, photos_in, show, timed

_FIRST_BOXES = "import sys, pipeline; pipeline.load_detector('voc').predict(sys.argv[1])"


def run(photos: Path, scratch: Path) -> None:
    photo = scratch / "photo.jpg"
    photo.write_bytes(photos_in(photos, 1)[0].data)
    for name in ("voc", "coco"):  # the first run on a machine compiles the graph
        detect(photo, scratch / f"warm-{name}", "--model", name)

    voc, coco = (detect(photos, scratch / name, "--model", name).rate for name in ("voc", "coco"))
    show("voc, int8, 448 px", f"{voc:.1f}/s")
    show("coco, int8, 448 px", f"{coco:.1f}/s, {coco / voc:.0%} of voc")
    seconds = sorted(timed("-c", _FIRST_BOXES, photo).seconds for _ in range(5))[2]
    show("load_detector('voc') and one predict", f"{seconds:.2f} s in a new process, median of 5")
