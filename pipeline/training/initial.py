"""The network that training starts from: a new one, or an existing model with more classes."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from pipeline.core.errors import UsageError
from pipeline.core.names import distinct_classes
from pipeline.training.settings import DEFAULT_INPUT_SIZE, TrainSettings
from pipeline.yolov1 import darknet_layers, detr
from pipeline.yolov1.files import ModelFile
from pipeline.yolov1.networks import Network, timm_trunk
from pipeline.yolov1.spec import ModelSpec
from pipeline.yolov1.trunk import fetch_trunk
from pipeline.yolov1.weights import load_network

DEFAULT_ARCHITECTURE = "detr"
_HEAD = {"head_width": 256, "head_kernels": [1, 3, 1], "dropout": 0.1}
_FINE_HEADS: dict[str, dict[str, Any]] = {
    "plain": _HEAD | {"head_width": 128},  # four times the cells, so the same work
    "pyramid": {"head_width": 128, "head_blocks": 3, "dropout": 0.35},
}
_PYRAMID_FOR_MANY_IMAGES = {"head_blocks": 2, "dropout": 0.2}
_ENCODER_LAYERS = 6
_VOTING_IOU = 0.65


def new_network(
    settings: TrainSettings,
    recipe: str,
    classes: tuple[str, ...],
    object_size: float = 0.25,
    votes: bool = False,
    few_images: bool = True,
) -> tuple[Network, bool]:
    """The network, and whether its trunk is pretrained. Its boxes start at `object_size`."""
    name = settings.architecture or DEFAULT_ARCHITECTURE
    side = settings.input_size or DEFAULT_INPUT_SIZE
    boxes = 2 if recipe == "paper" or name in darknet_layers.NAMED else 1
    architecture: dict[str, Any]
    if name in darknet_layers.NAMED:
        grid = -(-side // 64)
        layers = darknet_layers.NAMED[name](grid * grid * (5 * boxes + len(classes)))
        architecture = {"kind": "darknet", "layers": layers}
    elif name == "detr":
        stride = settings.stride or detr.STRIDE
        head = _HEAD if stride == detr.STRIDE else _FINE_HEADS[settings.head or "plain"]
        if settings.head == "pyramid" and not few_images:
            head = head | _PYRAMID_FOR_MANY_IMAGES
        grid = side // stride
        architecture = {"kind": name, "encoder_layers": _ENCODER_LAYERS, **head}
    else:
        channels, grid = _timm_shape(name, side)
        architecture = {"kind": "timm", "name": name, "channels": channels, **_HEAD}
    if recipe == "paper" and "dropout" in architecture:
        architecture["dropout"] = 0.5
    if (settings.ensemble or 1) > 1:
        architecture["ensemble"] = settings.ensemble
    spec = ModelSpec(
        architecture=architecture,
        classes=classes,
        input_size=side,
        grid=grid,
        boxes=boxes,
        activation="linear" if recipe == "paper" else "logistic",
        voting_iou=_VOTING_IOU if votes else None,
    )
    pretrained = settings.pretrained and architecture["kind"] != "darknet"
    try:
        network = Network(spec, pretrained)
    except Exception as error:
        if architecture["kind"] != "timm":
            raise
        raise UsageError(
            f"Cannot download the weights of {name} ({type(error).__name__}). "
            "Go online, or start from random weights with --no-pretrained."
        ) from error
    if pretrained and name == "detr":
        network.trunk.load_state_dict(detr.pretrained_weights(fetch_trunk(), network.trunk))
    _start_output_layers(network, object_size)
    return network.eval(), pretrained


def extended_network(model: ModelFile, recipe: str, classes: tuple[str, ...]) -> Network:
    """The model with all its own classes, and those of `classes` that are new to it."""
    old, spec = load_network(model), model.spec
    spec = replace(spec, classes=distinct_classes([*spec.classes, *classes]))
    if recipe == "tuned":  # its cross-entropies need logits
        spec = replace(spec, activation="logistic")
    if spec == old.spec:
        return old
    if spec.architecture["kind"] == "darknet":
        *layers, last = spec.architecture["layers"]
        layers.append(last | {"outputs": spec.grid**2 * spec.depth})
        spec = replace(spec, architecture=spec.architecture | {"layers": layers})

    network = Network(spec)
    _start_output_layers(network)
    outputs = old.output_layers()
    replaced = tuple(f"{name}." for name, layer in old.named_modules() if layer in outputs)
    kept = {k: v for k, v in old.state_dict().items() if not k.startswith(replaced)}
    network.load_state_dict(kept, strict=False)
    if spec.activation == old.spec.activation:
        pairs = (nn.ModuleList(own.output_layers()).parameters() for own in (network, old))
        for new, learnt in zip(*pairs, strict=True):
            per_cell = learnt.data.unflatten(0, (-1, old.spec.depth))
            new.data.unflatten(0, (-1, spec.depth))[:, : old.spec.depth] = per_cell
    return network.eval()


@torch.no_grad()
def _start_output_layers(network: Network, object_size: float = 0.25) -> None:
    """Begin with typical boxes and low confidence, so that the first steps are small ones."""
    spec = network.spec
    root = torch.tensor(min(object_size, 0.5)).sqrt().logit().item()
    one_box = [0.5, 0.5, 0.5, 0.5, 0] if spec.activation == "linear" else [0, 0, root, root, -4]
    one_cell = torch.tensor(one_box * spec.boxes + [0.0] * len(spec.classes))
    for output in network.output_layers():
        output.weight.mul_(0.05)
        output.bias.view(-1, spec.depth)[:] = one_cell


@torch.no_grad()
def lower_confidence(network: Network, factor: float) -> None:
    """Divide the odds of every box by `factor`."""
    spec = network.spec
    for output in network.output_layers():
        output.bias.view(-1, spec.depth)[:, 4 : 5 * spec.boxes : 5] -= math.log(factor)


@torch.no_grad()
def _timm_shape(name: str, side: int) -> tuple[int, int]:
    try:
        features = timm_trunk(name, side, pretrained=False).eval()(torch.zeros(1, 3, side, side))
    except (RuntimeError, ValueError, TypeError, AssertionError) as error:
        raise UsageError(
            f"--architecture {name} cannot be built for {side} pixels: {str(error).rstrip('.')}. "
            "Use detr, yolov1, yolov1-tiny, or the name of a timm model."
        ) from error
    return features.shape[1], features.shape[2]
