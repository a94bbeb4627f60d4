"""Every kind of model in one run: `coco`, `load_detector`, hub models, `--find` and exports."""

from pathlib import Path

from benchmarks import detectors, exported, hub


def run(photos: Path, scratch: Path) -> None:
    for part in (detectors, hub, exported):
        (own := scratch / part.__name__).mkdir()
        part.run(photos, own)
