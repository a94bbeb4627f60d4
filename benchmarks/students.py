"""How students of OWL-ViT do on VOC photos: false alarms, and mAP beside the teacher's."""

from pathlib import Path

import pipeline
from benchmarks.harness import photos_in, show
from tests.support.scenes import put, tar_bytes

NAMES = "person, car, dog, cat, bicycle"


def unlabelled(photos: Path, count: int, folder: Path) -> Path:
    samples = photos_in(photos.parent / "train", count)
    return put(folder, {"voc.tar": tar_bytes({sample.key: sample.data for sample in samples})})


def run(photos: Path, scratch: Path) -> None:
    mixed = unlabelled(photos, 300, scratch / "mixed")
    put(mixed, {"kangaroos.tar": (photos.parents[1] / "kangaroo/unlabelled.tar").read_bytes()})
    student = pipeline.train(mixed, scratch / "roos", find="kangaroo").model
    tally = pipeline.detect(photos, scratch / "alarms", model=student).tally
    show("VOC photos with a kangaroo box", f"{1 - tally.empty / tally.images:.1%}")
    real = pipeline.detect(photos.parents[1] / "kangaroo/test.tar", scratch / "real", model=student)
    seen = 1 - real.tally.empty / real.tally.images
    show("Kangaroo photos with one", f"{seen:.1%}, at {100 * real.mean_ap():.1f} AP")

    student = pipeline.train(
        unlabelled(photos, 1000, scratch / "voc"), scratch / "five", find=NAMES
    )
    for role, model in (("teacher", {"find": NAMES}), ("student", {"model": student.model})):
        scored = pipeline.detect(photos, scratch / role, **model)
        show(f"{role} of {NAMES}", f"{100 * scored.mean_ap():.1f} mAP in {scored.precision}")
