"""`--tile 640` on large scenes, beside the same photos one by one and supervision's slicer.

A scene is 2,400 by 1,800 pixels of labelled photos at their own size, in ragged rows. Every side
runs the same `voc` engine, in int8 at 448 pixels.
"""

import io
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import supervision
from PIL import Image

from benchmarks.harness import photos_in, show
from pipeline.core.pictures import DecodedPicture, Picture
from pipeline.core.records import Detections, Prediction, Sample, Truth
from pipeline.core.tiles import tile_windows
from pipeline.detectors import Detector
from pipeline.detectors.catalogue import open_model
from pipeline.metrics.ap import mean_ap
from pipeline.metrics.matches import match_table
from pipeline.metrics.matching import SCORE_FLOOR, Predicted
from pipeline.metrics.ranking import MatchRows, rank

WIDTH, HEIGHT, TILE, SCENES, TIMED_SCENES = 2400, 1800, 640, 12, 4
CORES = os.cpu_count() or 1
MIN_SCORE = 0.2
Contender = Callable[[Sequence[Sample], float], list[Detections]]


def scenes_of(photos: Iterator[Sample]) -> Iterator[tuple[Sample, list[Sample]]]:
    """Each scene, and the photos in it."""
    gaps = random.Random(0)
    for _ in range(SCENES):
        canvas, objects, used = Image.new("RGB", (WIDTH, HEIGHT), "grey"), [], []
        x, y, bottom = gaps.randrange(150), gaps.randrange(100), 0
        for photo in photos:
            image, _ = photo.picture.decode()
            if x + image.width > WIDTH:
                x, y = gaps.randrange(150), bottom + gaps.randrange(30)
            if y + image.height > HEIGHT:
                break
            canvas.paste(image, (x, y))
            objects += photo.truth.with_boxes(photo.truth.boxes + np.tile((x, y), 2)).objects
            used.append(photo)
            x, bottom = x + image.width + gaps.randrange(30), max(bottom, y + image.height)
        canvas.save(jpeg := io.BytesIO(), "JPEG", quality=92)
        yield Sample("", "", "", jpeg.getvalue(), Truth(tuple(objects))), used


class Remembering:
    """Spares running the network again when only the slicer's merging differs."""

    def __init__(self, detector: Detector) -> None:
        self._detector, self._seen = detector, {}

    def predict(self, pictures: Sequence[Picture], floor: float) -> list[Prediction]:
        [picture] = pictures
        if (key := hash(picture.pixels().tobytes())) not in self._seen:
            [self._seen[key]] = self._detector.predict(pictures, SCORE_FLOOR)
        geometry, found = self._seen[key]
        kept = found.scores >= floor
        strong = Detections(found.boxes[kept], found.scores[kept], found.classes[kept])
        return [Prediction(geometry, strong)]


def ours(detector: Detector) -> Contender:
    return lambda samples, floor: [
        result.detections for result in detector.predict([s.picture for s in samples], floor)
    ]


def slicer(detector: Detector, tiles_run: list[int], **settings: object) -> Contender:
    def label(samples: Sequence[Sample], floor: float) -> list[Detections]:
        def on_tile(pixels: np.ndarray) -> supervision.Detections:
            tiles_run.append(1)
            [(_, found)] = detector.predict([DecodedPicture(Image.fromarray(pixels))], floor)
            return supervision.Detections(
                found.boxes, confidence=found.scores, class_id=found.classes
            )

        sliced = supervision.InferenceSlicer(on_tile, TILE, **settings)
        merged = (sliced(sample.picture.pixels()) for sample in samples)
        return [Detections(found.xyxy, found.confidence, found.class_id) for found in merged]

    return label


def voc07(contender: Contender, samples: Sequence[Sample], floor: float = SCORE_FLOOR) -> float:
    classes, names = open_model().classes, [str(n) for n in range(len(samples))]
    predicted = Predicted.of(contender(samples, floor))
    matches = match_table(names, predicted, [sample.truth for sample in samples], classes)
    return 100 * mean_ap(rank(MatchRows.of(matches, names, classes), classes, len(names)))


def seconds(contender: Contender, samples: Sequence[Sample]) -> float:
    started = time.perf_counter()
    contender(samples, MIN_SCORE)
    return time.perf_counter() - started


def run(photos: Path, scratch: Path) -> None:
    scenes, parts = zip(*scenes_of(iter(photos_in(photos))), strict=True)
    singles = [photo for part in parts for photo in part]
    open_model().pin()
    plain, tiled = (open_model(tile=tile).open("cpu", "int8", CORES) for tile in (0, TILE))

    show(f"{len(singles)} photos one by one", f"{voc07(ours(plain), singles):.1f} mAP")
    show(f"In {SCENES} scenes, whole", f"{voc07(ours(plain), scenes):.1f} mAP")
    show(f"--tile {TILE}", f"{voc07(ours(tiled), scenes):.1f} mAP")
    remembered = Remembering(plain)
    by_ios = {"overlap_metric": "IOS", "iou_threshold": 0.7}
    merging = {"overlap_metric": "IOS", "overlap_filter": "non_max_merge"}
    for name, floor, settings in (
        ("its defaults", SCORE_FLOOR, {}),
        ("NMS at an IoU of 0.3", SCORE_FLOOR, {"iou_threshold": 0.3}),
        ("NMS by IoS", SCORE_FLOOR, by_ios),
        ("merging", 0.1, merging),  # weak boxes would swell the rest
    ):
        theirs = slicer(remembered, [], thread_workers=CORES, **settings)
        show(f"supervision's slicer, {name}", f"{voc07(theirs, scenes, floor):.1f} mAP")

    timed, views = scenes[:TIMED_SCENES], 1 + len(tile_windows(WIDTH, HEIGHT, TILE))
    images = len(singles) / seconds(ours(plain), singles)
    ours_took = seconds(ours(tiled), timed)
    rate = views * len(timed) / ours_took
    show("Photos a second, from bytes to boxes", f"{images:.1f}")
    show(f"Tiles a second, {views} to a scene", f"{rate:.1f}, {rate / images:.0%} of that")
    for workers in (1, CORES):
        tiles_run: list[int] = []
        took = seconds(slicer(plain, tiles_run, thread_workers=workers), timed)
        show(
            f"The slicer's, {len(tiles_run) // len(timed)} to a scene, thread_workers={workers}",
            f"{len(tiles_run) / took:.1f}, ours is {rate * took / len(tiles_run):.2f} times that, "
            f"and {took / ours_took:.2f} times in scenes a second",
        )
