"""The default trunk: DETR's ResNet-50 and the first layers of its encoder, trained on COCO.

The encoder does for this network what the fully connected layers do in the paper's: it lets every
cell see the whole image. Only `coco` uses DETR's decoder.
"""

import math
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional

from pipeline.yolov1.resnet import resnet50_stages

WIDTH = 256
STRIDE, FINE_STRIDE = 32, 16
CHANNELS = {STRIDE: 2 * WIDTH, FINE_STRIDE: 512 + WIDTH}
_HEADS = 8
_RENAMED = {
    "model.backbone.conv_encoder.model.conv1.": "stem.0.",
    "model.backbone.conv_encoder.model.bn1.": "stem.1.",
    "model.backbone.conv_encoder.model.": "",
    "model.input_projection.": "encoder.projection.",
    "model.encoder.": "encoder.",
}


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(WIDTH, WIDTH) for _ in range(4)
        )

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        def per_head(tokens: Tensor) -> Tensor:
            return tokens.unflatten(2, (_HEADS, -1)).transpose(1, 2)

        attended = functional.scaled_dot_product_attention(
            per_head(self.q_proj(queries)),
            per_head(self.k_proj(keys)),
            per_head(self.v_proj(values)),
        )
        return self.out_proj(attended.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    """The last part of an encoder or decoder layer, under the names that DETR's file gives it."""

    def add_feed_forward(self) -> None:
        # Linear layers as published, but OpenVINO's int8 convolutions are much the faster.
        self.fc1, self.fc2 = nn.Conv2d(WIDTH, 2048, 1), nn.Conv2d(2048, WIDTH, 1)
        self.relu = nn.ReLU()
        self.final_layer_norm = nn.LayerNorm(WIDTH)

    def feed_forward(self, tokens: Tensor) -> Tensor:
        column = self.fc2(self.relu(self.fc1(tokens.unsqueeze(2).permute(0, 3, 1, 2))))
        return self.final_layer_norm(tokens + column.flatten(2).transpose(1, 2))


class EncoderLayer(FeedForward):
    def __init__(self) -> None:
        super().__init__()
        self.self_attn, self.self_attn_layer_norm = Attention(), nn.LayerNorm(WIDTH)
        self.add_feed_forward()

    def forward(self, cells: Tensor, positions: Tensor) -> Tensor:
        placed = cells + positions
        attended = self.self_attn(placed, placed, cells)
        return self.feed_forward(self.self_attn_layer_norm(cells + attended))


class Encoder(nn.Module):
    """[N, 2048, S, S] to [N, 2 * WIDTH, S, S]: each cell's own look, then its look in context."""

    positions: Tensor

    def __init__(self, side: int, layers: int) -> None:
        super().__init__()
        self.side = side
        self.projection = nn.Conv2d(2048, WIDTH, 1)
        self.layers = nn.ModuleList(EncoderLayer() for _ in range(layers))
        self.register_buffer("positions", sine_positions(side), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        local = self.projection(features)
        cells = local.flatten(2).transpose(1, 2)
        for layer in self.layers:
            cells = layer(cells, self.positions)
        return torch.cat([local, cells.transpose(1, 2).unflatten(2, (self.side, self.side))], 1)


def sine_positions(side: int) -> Tensor:
    """[S*S, WIDTH]: waves over the row in the first half, and over the column in the second."""
    with torch.device("cpu"):  # real values, even while the weights are only being laid out
        periods = 10_000 ** (torch.arange(WIDTH // 4) / (WIDTH // 4))
        angles = torch.arange(1, side + 1)[:, None] * (2 * math.pi / side) / periods
        waves = torch.stack([angles.sin(), angles.cos()], 2).flatten(1)
        return torch.cat([waves.repeat_interleave(side, 0), waves.repeat(side, 1)], 1)


class FineTrunk(nn.Sequential):
    """The same stages, for small objects: layer2's detail beside the encoder's context."""

    def forward(self, features: Tensor) -> Tensor:
        *early, layer3, layer4, encoder = self
        for stage in early:
            features = stage(features)
        context = encoder(layer4(layer3(features)))[:, WIDTH:]
        detail = functional.avg_pool2d(features, 2)
        return torch.cat([detail, functional.interpolate(context, scale_factor=2.0)], 1)


def build(normalise: nn.Module, input_size: int, stride: int, encoder_layers: int) -> nn.Sequential:
    """Gives CHANNELS[stride] features for each `stride` pixels."""
    stages = OrderedDict(
        normalise=normalise,
        **resnet50_stages(),
        encoder=Encoder(input_size // STRIDE, encoder_layers),
    )
    return FineTrunk(stages) if stride == FINE_STRIDE else nn.Sequential(stages)


def pretrained_weights(
    path: Path, module: nn.Module, renamed: Mapping[str, str] = _RENAMED
) -> dict[str, Tensor]:
    """The published weights under the names that `module` gives them; by default, a trunk's."""
    wanted = module.state_dict()
    weights = {name: torch.tensor(0) for name in wanted if name.endswith("num_batches_tracked")}
    with safe_open(path, "pt") as file:
        for name in file.keys():  # noqa: SIM118
            theirs = next((prefix for prefix in renamed if name.startswith(prefix)), None)
            if theirs and (ours := name.replace(theirs, renamed[theirs])) in wanted:
                weights[ours] = file.get_tensor(name).view(wanted[ours].shape)
    return weights
