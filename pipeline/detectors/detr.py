"""The whole of DETR (Carion et al., 2020): the bundled models' trunk, then its own decoder.

N images, Q queries, S cells a side, C classes.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import relu

from pipeline.detectors.coco import CATEGORY_IDS, NO_OBJECT_WEIGHT, PROCESSING
from pipeline.detectors.graph import PixelGraph
from pipeline.detectors.quantise import Ranges, quantise
from pipeline.yolov1 import detr
from pipeline.yolov1.detr import WIDTH, Attention, FeedForward
from pipeline.yolov1.networks import IMAGENET_MEAN, IMAGENET_STD, Normalise
from pipeline.yolov1.trunk import fetch_trunk

_LAYERS, _QUERIES = 6, 100
_OUTPUTS = 92  # COCO's category ids, gaps included, and then "no object"
_RENAMED = {
    "model.decoder.": "",
    "model.query_position_embeddings.": "queries.",
    "class_labels_classifier.": "classifier.",
    "bbox_predictor.layers.": "box_layers.",
}


class DecoderLayer(FeedForward):
    def __init__(self) -> None:
        super().__init__()
        self.self_attn, self.self_attn_layer_norm = Attention(), nn.LayerNorm(WIDTH)
        self.encoder_attn, self.encoder_attn_layer_norm = Attention(), nn.LayerNorm(WIDTH)
        self.add_feed_forward()

    def forward(self, found: Tensor, queries: Tensor, cells: Tensor, placed: Tensor) -> Tensor:
        asking = found + queries
        found = self.self_attn_layer_norm(found + self.self_attn(asking, asking, found))
        seen = self.encoder_attn(found + queries, placed, cells)
        return self.feed_forward(self.encoder_attn_layer_norm(found + seen))


class Decoder(nn.Module):
    """The trunk's features to boxes [N, Q, 4] in 0-1 and scores [N, Q, C], both in fp32."""

    positions: Tensor
    categories: Tensor

    def __init__(self, side: int, categories: Sequence[int]) -> None:
        super().__init__()
        self.queries = nn.Embedding(_QUERIES, WIDTH)
        self.layers = nn.ModuleList(DecoderLayer() for _ in range(_LAYERS))
        self.layernorm = nn.LayerNorm(WIDTH)
        self.classifier = nn.Linear(WIDTH, _OUTPUTS)
        self.box_layers = nn.ModuleList(nn.Linear(WIDTH, size) for size in (WIDTH, WIDTH, 4))
        self.register_buffer("positions", detr.sine_positions(side), persistent=False)
        self.register_buffer("categories", torch.tensor(categories, device="cpu"), persistent=False)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        cells = features[:, WIDTH:].flatten(2).transpose(1, 2)
        placed, queries = cells + self.positions, self.queries.weight
        found = torch.zeros_like(queries).expand(cells.shape[0], -1, -1)
        for layer in self.layers:
            found = layer(found, queries, cells, placed)
        found = self.layernorm(found)

        first, second, last = self.box_layers
        centres, sizes = last(relu(second(relu(first(found))))).float().sigmoid().split(2, 2)
        scores = self.classifier(found).float().softmax(2).index_select(2, self.categories)
        return torch.cat([centres - sizes / 2, centres + sizes / 2], 2), scores


def load_detr() -> PixelGraph:
    """The published weights, in fp32."""
    side, path = PROCESSING.side, fetch_trunk()
    with torch.device("meta"):
        trunk = detr.build(Normalise(IMAGENET_MEAN, IMAGENET_STD), side, detr.STRIDE, _LAYERS)
        decoder = Decoder(side // detr.STRIDE, CATEGORY_IDS)
    trunk.load_state_dict(detr.pretrained_weights(path, trunk), assign=True)
    decoder.load_state_dict(detr.pretrained_weights(path, decoder, _RENAMED), assign=True)
    decoder.classifier.bias.data[-1] -= math.log(NO_OBJECT_WEIGHT)
    return PixelGraph(PROCESSING, trunk, decoder).eval()


def int8_detr(calibration: Ranges) -> Any:
    return quantise(load_detr(), calibration)


def quantised_in_decoder(graph: PixelGraph) -> list[str]:
    """The feed-forward layers are most of the decoder's work. Its attention stays in fp32."""
    names = (name for name, _ in graph.named_modules())
    return [name for name in names if name.startswith("head.") and name.endswith(("fc1", "fc2"))]
