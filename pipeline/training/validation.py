"""Scoring a model on labelled images with the same matching and AP as `detect`."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from pipeline.core.records import Detections, Prediction, Sample
from pipeline.core.threads import chunks
from pipeline.detectors import Detector
from pipeline.detectors.processing import processing_of
from pipeline.metrics.matches import match_table
from pipeline.metrics.matching import SCORE_FLOOR, Predicted
from pipeline.metrics.ranking import MatchRows, Ranking, content_order, rank
from pipeline.training import peers
from pipeline.training.examples import Labelled, labelled
from pipeline.yolov1.grid import decode
from pipeline.yolov1.spec import ModelSpec

Answer = tuple[Labelled, Detections]


def answers_from_grid(
    images: Sequence[Labelled], grid: Tensor, spec: ModelSpec
) -> Iterator[Answer]:
    boxes, scores = (torch.nan_to_num(t, 0, 0, 0).cpu().numpy() for t in decode(grid, spec))
    for image, own_boxes, own_scores in zip(images, boxes, scores, strict=True):
        yield (
            image,
            processing_of(spec).finish([own_boxes, own_scores], image.geometry, SCORE_FLOOR),
        )


def answers_from_detector(
    samples: Iterable[Sample], detector: Detector, spec: ModelSpec
) -> Iterator[Answer]:
    for chunk in chunks(samples, 64):
        results = detector.predict([sample.picture for sample in chunk], SCORE_FLOOR)
        for sample, result in zip(chunk, results, strict=True):
            if not isinstance(result, Prediction):
                raise result
            yield labelled(sample, spec), result.detections


def ranking_of(mine: Iterable[Answer], classes: Sequence[str]) -> Ranking:
    """Rank every worker's answers together. Averaging their own APs would be wrong."""
    answers = peers.all_gather(list(mine))
    hashes = [image.hash for image, _ in answers]
    answers = [answers[i] for i in content_order(hashes, hashes).argsort()]
    names = [str(number) for number in range(len(answers))]
    predicted = Predicted.of([found for _, found in answers])
    matches = match_table(names, predicted, [image.truth for image, _ in answers], classes)
    return rank(MatchRows.of(matches, names, classes), classes, len(names))
