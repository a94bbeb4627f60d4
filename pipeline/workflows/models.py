"""Loading and importing models."""

import heapq
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from pipeline import storage
from pipeline.annotations.candidates import read_limited
from pipeline.annotations.yolo import parse_class_list
from pipeline.core.digest import content_hash
from pipeline.core.errors import ImageError, UsageError
from pipeline.core.kinds import without_suffix
from pipeline.core.limits import MAX_IMAGE_LABEL_BYTES
from pipeline.core.pictures import decode
from pipeline.core.records import Sample
from pipeline.detectors.catalogue import ModelLike, open_yolov1
from pipeline.inputs.finding import find_input
from pipeline.inputs.slices import read_input
from pipeline.inputs.sources import Input, no_images
from pipeline.storage import Entry
from pipeline.storage.archives import Member
from pipeline.storage.files import PathLike
from pipeline.storage.registry import MODEL_FILE
from pipeline.workflows.places import lasting_place
from pipeline.yolov1.files import DEFAULT_MODEL, ModelFile, open_model_file
from pipeline.yolov1.spec import ModelCard

if TYPE_CHECKING:
    from pipeline.yolov1.networks import Network


def load_model(model: ModelLike = DEFAULT_MODEL) -> "Network":
    """A YOLOv1 as an fp32 module in eval mode. It takes RGB in 0-1, [N, 3, side, side]."""
    from pipeline.yolov1.weights import load_network

    return load_network(open_yolov1(model, "load_model", "Run it with pipeline.load_detector."))


def import_darknet(
    cfg: PathLike,
    weights: PathLike,
    dest: PathLike,
    *,
    classes: PathLike | None = None,
    calibrate: PathLike | None = None,
) -> ModelFile:
    """Convert Darknet files. `calibrate` names images for int8; their labels measure its cost."""
    from pipeline.yolov1.darknet_cfg import parse_cfg
    from pipeline.yolov1.darknet_weights import read_darknet_weights
    from pipeline.yolov1.weights import save_network

    uri = lasting_place(dest)
    if os.path.isdir(uri):
        uri = f"{uri}/{MODEL_FILE}"
    if storage.stat(uri):
        raise UsageError(f"{uri} already exists. Give a new file name.")
    names = parse_class_list(_text(classes), str(classes)) if classes else {}
    spec = parse_cfg(_text(cfg), str(cfg), [names[number] for number in sorted(names)])
    found = find_input(calibrate) if calibrate else None
    entry = _existing(weights)
    network = read_darknet_weights(entry, spec)
    card = ModelCard(name=without_suffix(storage.name_of(entry.uri)), recipe="paper")
    save_network(uri, network, _calibrated(card, network, found) if found else card)
    return open_model_file(uri)


def _calibrated(card: ModelCard, network: "Network", found: Input) -> ModelCard:
    import torch

    from pipeline.detectors.graph import detector
    from pipeline.detectors.quantise import CALIBRATION_IMAGES
    from pipeline.training.accuracy import calibrate, with_accuracy

    chosen = heapq.nsmallest(
        CALIBRATION_IMAGES, _readable(found), key=lambda s: content_hash(s.data)
    )
    if not chosen:
        raise no_images(found.root)
    card = replace(card, calibration=calibrate(detector(network), chosen))
    used = {sample.data for sample in chosen}

    def held_out() -> Iterator[Sample]:
        return (
            s
            for s in _readable(found)
            if s.truth and not s.truth.model_labelled and s.data not in used
        )

    has_labels = next(held_out(), None) is not None
    return with_accuracy(card, network, held_out, torch.get_num_threads()) if has_labels else card


def _readable(found: Input) -> Iterator[Sample]:
    for sample in read_input(found):
        try:
            decode(sample.data, at_least=1)
        except ImageError:
            continue
        yield sample


def _existing(path: PathLike) -> Entry:
    if entry := storage.stat(storage.resolve(path)):
        return entry
    raise UsageError(f"{path} is not a file. Check the path.")


def _text(path: PathLike) -> bytes:
    return read_limited(Member.of(_existing(path)), str(path), MAX_IMAGE_LABEL_BYTES)
