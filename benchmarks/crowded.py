"""Default training on small and crowded objects: its accuracy, and how long it takes."""

from pathlib import Path

import pipeline
from benchmarks.harness import lookonce, show

#: The splits to validate on and to score. The aquarium photos have no third one.
SPLITS = {"bccd.tar": ("val", "test"), "aquarium/full.tar": ("valid", "valid")}


def run(photos: Path, scratch: Path) -> None:
    for number, (name, (validation, scored)) in enumerate(SPLITS.items()):
        images, model = photos.parents[1] / name, scratch / f"model-{number}"
        took = lookonce("train", images, model, "--split", "train", "--val-split", validation)
        found = pipeline.detect(images, scratch / f"out-{number}", model=model, split=scored)
        figures = f"{100 * found.mean_ap():.1f} mAP in {found.precision}"
        show(f"{name}, {scored}", f"{figures}, after {took.seconds / 60:.1f} minutes")
