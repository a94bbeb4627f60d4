"""Networks described as Darknet describes them: a list of layers. The paper's two are here."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Layer = dict[str, Any]
LEAKY_SLOPE = 0.1
POOL: Layer = {"type": "maxpool", "size": 2, "stride": 2}


def _conv(size: int, filters: int, stride: int = 1, batch_norm: bool = False) -> Layer:
    shape = {"size": size, "filters": filters, "stride": stride, "padding": size // 2}
    return {"type": "convolutional", **shape, "batch_norm": batch_norm, "activation": "leaky"}


def _connected(outputs: int, activation: str) -> Layer:
    return {"type": "connected", "outputs": outputs, "batch_norm": False, "activation": activation}


def paper_layers(outputs: int) -> list[Layer]:
    """Figure 3 of the paper: 24 convolutions and 2 fully connected layers."""
    return [
        {"type": "crop"},
        *(_conv(7, 64, stride=2), POOL),
        *(_conv(3, 192), POOL),
        *(_conv(1, 128), _conv(3, 256), _conv(1, 256), _conv(3, 512), POOL),
        *[_conv(1, 256), _conv(3, 512)] * 4,
        *(_conv(1, 512), _conv(3, 1024), POOL),
        *[_conv(1, 512), _conv(3, 1024)] * 2,
        *(_conv(3, 1024), _conv(3, 1024, stride=2), _conv(3, 1024), _conv(3, 1024)),
        _connected(4096, "leaky"),
        {"type": "dropout", "probability": 0.5},
        _connected(outputs, "linear"),
    ]


def tiny_layers(outputs: int) -> list[Layer]:
    """Darknet's yolov1-tiny."""
    stages = [(_conv(3, 16 << stage, batch_norm=True), POOL) for stage in range(6)]
    return [
        *(layer for stage in stages for layer in stage),
        _conv(3, 1024, batch_norm=True),
        _conv(3, 256, batch_norm=True),
        _connected(outputs, "linear"),
    ]


NAMED = {"yolov1": paper_layers, "yolov1-tiny": tiny_layers}


class CropScaling(nn.Module):
    """All that Darknet's crop layer does at inference."""

    def forward(self, pixels: Tensor) -> Tensor:
        return 2 * pixels - 1


class LocallyConnected(nn.Module):
    """A convolution with weights of its own at each position."""

    def __init__(self, channels: int, side: int, layer: Layer) -> None:
        super().__init__()
        self.window = layer["size"], 1, layer["padding"], layer["stride"]
        self.side = side
        inputs = channels * layer["size"] ** 2
        self.weight = nn.Parameter(torch.randn(side * side, layer["filters"], inputs) / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(layer["filters"], side * side))

    def forward(self, features: Tensor) -> Tensor:
        patches = functional.unfold(features, *self.window).permute(2, 0, 1)  # position, N, inputs
        outputs = (patches @ self.weight.transpose(1, 2)).permute(1, 2, 0) + self.bias
        return outputs.unflatten(2, (self.side, self.side))


def build_layers(layers: list[Layer], side: int) -> list[nn.Sequential]:
    """One block of modules per layer."""
    channels, blocks = 3, []
    for layer in layers:
        modules, channels, side = _build(layer, channels, side)
        if side < 1:
            raise ValueError("the layers shrink the image to nothing")
        if layer.get("activation") == "leaky":
            modules.append(nn.LeakyReLU(LEAKY_SLOPE))
        elif layer.get("activation") == "relu":
            modules.append(nn.ReLU())
        blocks.append(nn.Sequential(*modules))
    return blocks


def _build(layer: Layer, channels: int, side: int) -> tuple[list[nn.Module], int, int]:
    normed = layer.get("batch_norm", False)
    match layer["type"]:
        case "crop":
            return [CropScaling()], channels, side
        case "dropout":
            return [nn.Dropout(layer["probability"])], channels, side
        case "maxpool":
            pool = nn.MaxPool2d(layer["size"], layer["stride"], ceil_mode=True)
            return [pool], channels, math.ceil(side / layer["stride"])
        case "connected":
            linear = _initialised(nn.Linear(channels * side * side, layer["outputs"], not normed))
            norm = [nn.BatchNorm1d(layer["outputs"])] if normed else []
            return [nn.Flatten(), linear, *norm], layer["outputs"], 1
    filters, size, stride, padding = (
        layer[key] for key in ("filters", "size", "stride", "padding")
    )
    side = (side + 2 * padding - size) // stride + 1
    if layer["type"] == "local":
        return [LocallyConnected(channels, side, layer)], filters, side
    conv = _initialised(nn.Conv2d(channels, filters, size, stride, padding, bias=not normed))
    return [conv, *([nn.BatchNorm2d(filters)] if normed else [])], filters, side


def _initialised(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    # With torch's default scale, the signal dies out long before the 24th convolution.
    nn.init.kaiming_uniform_(layer.weight, a=LEAKY_SLOPE)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
