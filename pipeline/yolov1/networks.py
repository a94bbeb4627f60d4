"""Every architecture as one plain module: a trunk, then a head that ends in the YOLOv1 grid."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.yolov1 import detr
from pipeline.yolov1.darknet_layers import LEAKY_SLOPE, build_layers
from pipeline.yolov1.pyramid import PyramidHead, PyramidTrunk
from pipeline.yolov1.spec import ModelSpec

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Network(nn.Module):
    """RGB in 0-1, [N, 3, side, side], to the raw grid [N, S, S, 5B+C]. See `grid.decode`."""

    trunk: nn.Sequential
    head: Any  # a Sequential, a pyramid, or an ensemble of either

    def __init__(self, spec: ModelSpec, pretrained: bool = False) -> None:
        """With `pretrained`, a timm trunk is downloaded rather than left random."""
        super().__init__()
        self.spec, self.input_size, self.classes = spec, spec.input_size, spec.classes
        architecture = spec.architecture
        if architecture["kind"] == "darknet":
            self.trunk, self.head = _darknet(spec)
        elif architecture["kind"] == "timm":
            self.trunk = timm_trunk(architecture["name"], spec.input_size, pretrained)
            self.head = _heads(partial(_convolutional_head, architecture["channels"], spec), spec)
        else:
            self.trunk, self.head = _detr(spec)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.trunk(images))

    def stages(self) -> list[nn.Module]:
        """The parts of the trunk that hold weights, from the input on."""
        last = self.trunk[-1]
        parts = last.stages() if isinstance(last, TimmFeatures) else list(self.trunk)
        return [part for part in parts if any(True for _ in part.parameters())]

    def output_layers(self) -> list[Any]:
        """Each head's last layer. Its outputs run cell by cell, 5B+C for each."""
        heads = self.head if isinstance(self.head, Ensemble) else [self.head]
        return [
            [layer for layer in head.modules() if isinstance(layer, nn.Conv2d | nn.Linear)][-1]
            for head in heads
        ]


class Ensemble(nn.ModuleList):
    """Heads on one trunk, whose grids are averaged. Each overfits in its own way, which cancels.

    They must learn apart for that, so in training the grids follow one another as a longer batch.
    """

    def forward(self, features: Tensor) -> Tensor:
        grids = [head(features) for head in self]
        return torch.cat(grids) if self.training else torch.stack(grids).mean(0)


class Normalise(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        for name, values in (("mean", mean), ("std", std)):
            tensor = torch.tensor(values, device="cpu").view(3, 1, 1)
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class ChannelsLast(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return features.permute(0, 2, 3, 1)


class TimmFeatures(nn.Module):
    """A timm backbone's last feature map, as [N, channels, S, S]."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone = backbone
        self.channels_last = getattr(backbone, "output_fmt", None) == "NHWC"

    def forward(self, images: Tensor) -> Tensor:
        features = self.backbone(images)[-1]
        return features.permute(0, 3, 1, 2) if self.channels_last else features

    def stages(self) -> list[nn.Module]:
        return list(getattr(self.backbone, "model", self.backbone).children())


def timm_trunk(name: str, side: int, pretrained: bool) -> nn.Sequential:
    import timm

    settings = timm.get_pretrained_cfg(name)
    size: dict[str, Any] = {"img_size": side} if settings and settings.fixed_input_size else {}
    backbone = timm.create_model(name, pretrained, features_only=True, out_indices=(-1,), **size)
    mean, std = (settings.mean, settings.std) if settings else (IMAGENET_MEAN, IMAGENET_STD)
    return nn.Sequential(Normalise(mean, std), TimmFeatures(backbone))


def _heads(new_head: Callable[[], nn.Module], spec: ModelSpec) -> nn.Module:
    return Ensemble(new_head() for _ in range(spec.ensemble)) if spec.ensemble > 1 else new_head()


def _convolutional_head(channels: int, spec: ModelSpec) -> nn.Sequential:
    width = spec.architecture["head_width"]
    layers: list[nn.Module] = [nn.Dropout2d(spec.architecture["dropout"])]
    for size in spec.architecture["head_kernels"]:
        conv = nn.Conv2d(channels, width, size, padding=size // 2, bias=False)
        layers += [conv, nn.BatchNorm2d(width), nn.LeakyReLU(LEAKY_SLOPE)]
        channels = width
    return nn.Sequential(*layers, nn.Conv2d(channels, spec.depth, 1), ChannelsLast())


def _detr(spec: ModelSpec) -> tuple[nn.Sequential, nn.Module]:
    architecture, stride = spec.architecture, spec.input_size // spec.grid
    normalise = Normalise(IMAGENET_MEAN, IMAGENET_STD)
    trunk = detr.build(normalise, spec.input_size, stride, architecture["encoder_layers"])
    if "head_blocks" not in architecture:
        return trunk, _heads(partial(_convolutional_head, detr.CHANNELS[stride], spec), spec)
    width, blocks, dropout = (architecture[key] for key in ("head_width", "head_blocks", "dropout"))
    stages = OrderedDict(trunk.named_children())
    return PyramidTrunk(stages), _heads(
        partial(PyramidHead, width, blocks, dropout, spec.depth), spec
    )


def _darknet(spec: ModelSpec) -> tuple[nn.Sequential, nn.Sequential]:
    layers = spec.architecture["layers"]
    blocks = build_layers(layers, spec.input_size)
    first = next(i for i, layer in enumerate(layers) if layer["type"] in ("local", "connected"))
    as_grid = nn.Unflatten(1, (spec.grid, spec.grid, spec.depth))
    return nn.Sequential(*blocks[:first]), nn.Sequential(*blocks[first:], as_grid)
