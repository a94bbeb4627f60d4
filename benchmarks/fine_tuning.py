"""What fine-tuning costs the bundled models on their own classes."""

import tarfile
from pathlib import Path

import pipeline
from benchmarks.harness import photos_in, show
from pipeline.yolov1.darknet_cfg import VOC_CLASSES
from tests.support.scenes import put, tar_bytes


def run(photos: Path, scratch: Path) -> None:
    shard = min((photos.parent / "train").glob("*.tar"))
    stems = {Path(sample.key).stem for sample in photos_in(shard, 100)}
    with tarfile.open(shard) as tar:
        files = {m.name: tar.extractfile(m).read() for m in tar if Path(m.name).stem in stems}
    inputs = {
        "voc-fast": put(scratch / "hundred", {"a.tar": tar_bytes(files)}),
        "voc": photos.parents[1] / "kangaroo/test.tar",
    }
    for start, images in inputs.items():
        tuned = pipeline.train(images, scratch / start, from_model=start).model
        before, after = (
            pipeline.detect(photos, scratch / f"{start}-{n}", model=model, classes=VOC_CLASSES)
            for n, model in enumerate((start, tuned))
        )
        figures = f"{100 * before.mean_ap():.1f} to {100 * after.mean_ap():.1f} mAP"
        show(f"--from {start} on {images.name}", f"{figures}, in {after.precision}")
