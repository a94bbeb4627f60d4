"""Make `coco`'s card: its int8 calibration, and the mAP that says whether `auto` may use it.

python examples/calibrate_coco.py CALIBRATION_IMAGES HELD_OUT_IMAGES
"""

import json
import sys
import tempfile
from dataclasses import asdict, replace
from itertools import islice

import pipeline
from pipeline.detectors.coco import CARD, NAME
from pipeline.detectors.detr import load_detr, quantised_in_decoder
from pipeline.detectors.quantise import CALIBRATION_IMAGES, calibration_of, observe
from pipeline.inputs.finding import find_input
from pipeline.inputs.slices import read_input
from pipeline.yolov1.spec import ModelCard


def save(card: ModelCard) -> None:
    CARD.write_text(json.dumps(asdict(card)) + "\n")


def main(calibration_images: str, held_out: str) -> None:
    graph = load_detr()
    samples = islice(read_input(find_input(calibration_images)), CALIBRATION_IMAGES)
    images = (graph.processing.prepare(sample.picture)[0] for sample in samples)
    seen = observe(graph, images, also=quantised_in_decoder(graph))
    card = ModelCard(name=NAME, calibration=calibration_of(seen))
    save(card)

    accuracy = {}
    for precision in ("int8", "fp32"):
        with tempfile.TemporaryDirectory() as output:
            run = pipeline.detect(held_out, output, model=NAME, device="cpu", precision=precision)
        accuracy[precision] = run.mean_ap()
    save(replace(card, accuracy=accuracy, validation_images=run.tally.labelled))
    print(accuracy)


if __name__ == "__main__":
    main(*sys.argv[1:])
