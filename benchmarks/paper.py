"""The paper's own network, with seeded weights, beside stock Ray Data."""

from dataclasses import replace
from pathlib import Path

from benchmarks.harness import detect, photos_in
from benchmarks.peers import compare
from pipeline.detectors.graph import detector
from pipeline.training.accuracy import calibrate
from pipeline.training.initial import new_network
from pipeline.training.settings import TrainSettings
from pipeline.yolov1.darknet_cfg import VOC_CLASSES
from pipeline.yolov1.spec import ModelCard
from pipeline.yolov1.weights import save_network
from tests.support.scenes import put, tar_bytes


def run(photos: Path, scratch: Path) -> None:
    network, _ = new_network(TrainSettings(architecture="yolov1"), "paper", VOC_CLASSES)
    network.spec = replace(network.spec, resize="darknet")  # as an imported model has
    samples, model = photos_in(photos, 150), scratch / "yolov1.safetensors"
    card = ModelCard(name="yolov1", calibration=calibrate(detector(network), samples[:4]))
    save_network(str(model), network, card)
    put(scratch / "in", {"a.tar": tar_bytes({sample.key: sample.data for sample in samples})})
    ours = detect(scratch / "in", scratch / "out", "--model", model, "--precision", "int8")
    compare(model, ours, {"bare": 60, "ray-defaults": 48, "ray-all-cores": 48}, photos, scratch)
