"""Rounding to 8 bits, and the graph that OpenVINO makes of it."""

import numpy as np
import skimage.data
import torch
from torch.nn import functional

from pipeline.detectors.engine import engine_settings
from pipeline.detectors.graph import detector
from pipeline.detectors.quantise import calibration_of, observe, quantise
from pipeline.detectors.quiet_openvino import openvino
from pipeline.detectors.rounding import round_weights
from pipeline.training.initial import new_network
from pipeline.training.settings import TrainSettings


def test_every_calibrated_layer_runs_on_integers():
    network, _ = new_network(TrainSettings(input_size=64, pretrained=False), "tuned", ("a",))
    graph = detector(network)
    calibration = calibration_of(observe(graph, [skimage.data.astronaut()[::8, ::8].copy()]))
    compiled = openvino.Core().compile_model(
        quantise(graph, calibration), "CPU", engine_settings("int8")
    )
    on_integers = [
        node
        for node in compiled.get_runtime_model().get_ordered_ops()
        if node.get_rt_info()["layerType"].astype(str) in ("Convolution", "FullyConnected")
        and node.get_input_element_type(0).is_integral()
    ]
    assert len(on_integers) == len(calibration) == 53 + 1 + 6 * 6  # ResNet, projection, encoder


def test_a_first_layers_rounding_errors_cancel_on_a_photo():
    filters = np.random.default_rng(0).normal(size=(16, 3, 7, 7)).astype(np.float32)
    photo = torch.from_numpy(skimage.data.astronaut()).permute(2, 0, 1)[None] / 255 - 0.5
    integers, steps = round_weights(filters, -0.5, 0.5)

    def error(rounded):
        return functional.conv2d(photo, torch.from_numpy(rounded * steps - filters)).norm()

    assert error(integers) < error((filters / steps).round()) / 3


def test_bright_pixels_cannot_overflow_a_cpu_without_vnni():
    filters = np.random.default_rng(0).normal(size=(16, 3, 7, 7)).astype(np.float32)
    integers, _ = round_weights(filters, 0, 1)
    assert 2 * 255 * int(np.abs(integers).max()) < 2**15
