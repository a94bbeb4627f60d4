"""A tiny model whose answers can be worked out by hand."""

import numpy as np
import torch

from pipeline.detectors.graph import detector
from pipeline.detectors.quantise import calibration_of, observe
from pipeline.yolov1.assignment import Objects
from pipeline.yolov1.networks import Network
from pipeline.yolov1.spec import ModelCard, ModelSpec
from pipeline.yolov1.weights import save_network

COLOURS = ("red", "green", "blue")
GRID = 4


def certain(boxes, classes):
    """Objects as people label them."""
    return Objects(boxes, classes, np.ones(len(classes)))


def _conv(size, filters):
    shape = {"size": size, "stride": size, "padding": 0, "filters": filters}
    return {"type": "convolutional", "activation": "linear", "batch_norm": False, **shape}


@torch.no_grad()
def colour_network(gains=(1, 1, 1), spread=1.0):
    """Each of 4 by 4 cells predicts its own square. A colour's score is its mean in that cell."""
    outputs = {"type": "connected", "outputs": GRID * GRID * 8, "activation": "linear"}
    spec = ModelSpec(
        architecture={"kind": "darknet", "layers": [_conv(16, 3), _conv(1, 3), outputs]},
        classes=COLOURS,
        input_size=64,
        grid=GRID,
        boxes=1,
        activation="linear",
    )
    network = Network(spec).eval()
    network.trunk[0][0].weight[:] = torch.eye(3)[:, :, None, None] / 256
    network.trunk[1][0].weight[:] = torch.diag(torch.tensor(gains))[:, :, None, None]
    [output] = network.output_layers()
    output.weight.zero_()
    per_cell = output.weight.view(GRID * GRID, 8, 3, GRID * GRID)
    for cell in range(GRID * GRID):
        per_cell[cell, 5:, :, cell] = torch.eye(3)
    root = (spread / GRID) ** 0.5
    output.bias.view(-1, 8)[:] = torch.tensor([0.5, 0.5, root, root, 1, 0, 0, 0])
    return network


def save_colour_model(path, gains=(1, 1, 1), trained_on=(), spread=1.0):
    """Marked safe for int8, so that actors start without importing torch."""
    network = colour_network(gains, spread)
    white = np.full((64, 64, 3), 255, np.uint8)
    calibration = calibration_of(observe(detector(network), [white]))
    card = ModelCard(name="colours", calibration=calibration, accuracy={"fp32": 1, "int8": 1})
    save_network(str(path), network, card, trained_on)
    return path
