"""The network for small and crowded objects: a head that reads three levels of the DETR trunk."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.yolov1 import detr

_FINE_CHANNELS = 512 + 1024  # layer2 and layer3
_COARSE_CHANNELS = 2 * detr.WIDTH  # layer4, projected, and the encoder


class PyramidTrunk(nn.Sequential):
    """Gives one map with a cell for every 16 pixels, so that it can be cached like any other.

    Each cell of the coarse level is spread over the four fine cells that it covers.
    """

    def forward(self, features: Tensor) -> Tensor:
        *early, layer3, layer4, encoder = self
        for stage in early:
            features = stage(features)
        middle = layer3(features)
        coarse = functional.pixel_shuffle(encoder(layer4(middle)), 2)
        return torch.cat([functional.avg_pool2d(features, 2), middle, coarse], 1)


class PyramidHead(nn.Module):
    """Adds the coarse level's context to the fine level's detail, and refines the sum."""

    def __init__(self, width: int, blocks: int, dropout: float, outputs: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout2d(dropout)
        self.fine = _convolution(_FINE_CHANNELS, width, 1)
        self.coarse = nn.Sequential(
            _convolution(_COARSE_CHANNELS, width, 1), _convolution(width, width, 3)
        )
        self.blocks = nn.ModuleList(_convolution(width, width, 3) for _ in range(blocks))
        self.output = nn.Conv2d(width, outputs, 1)

    def forward(self, features: Tensor) -> Tensor:
        fine, coarse = features[:, :_FINE_CHANNELS], features[:, _FINE_CHANNELS:]
        context = self.coarse(self.dropout(functional.pixel_unshuffle(coarse, 2)))
        cells = self.fine(self.dropout(fine)) + functional.interpolate(context, scale_factor=2.0)
        for block in self.blocks:
            cells = cells + block(cells)
        return self.output(cells).permute(0, 2, 3, 1)


def _convolution(inputs: int, outputs: int, size: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())
