"""Calibrating a network for int8, and building the OpenVINO graph that uses the calibration.

A calibration is only each layer's input range, by module name. So a model file stays small, and
outlives any version of OpenVINO.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.core.boxes import Array
from pipeline.detectors.graph import PixelGraph, detector
from pipeline.detectors.rounding import round_weights
from pipeline.yolov1.files import ModelFile
from pipeline.yolov1.networks import Ensemble
from pipeline.yolov1.weights import load_network

CALIBRATION_IMAGES = 32
Ranges = dict[str, list[float]]
_LARGE_MATRIX = 4_000_000  # but for DETR's, smaller linear layers lose more than they save


def observe(graph: PixelGraph, images: Iterable[Array], also: Sequence[str] = ()) -> list[Ranges]:
    """For each image, the least and greatest input of each layer that is worth quantising.

    `also` names further layers.
    """
    seen: list[Ranges] = []

    def record(name: str, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen[-1][name] = [inputs[0].min().item(), inputs[0].max().item()]

    device = next(graph.parameters()).device
    with ExitStack() as hooks, torch.no_grad():
        for name, layer in [
            *_worth_quantising(graph),
            *((n, graph.get_submodule(n)) for n in also),
        ]:
            hooks.enter_context(layer.register_forward_pre_hook(partial(record, name)))
        for pixels in images:
            seen.append({})
            graph(torch.from_numpy(pixels[None]).to(device))
    return seen


def calibration_of(seen: Sequence[Ranges]) -> Ranges:
    """The mean range rather than the widest, which one odd image would stretch."""
    return {name: np.mean(sorted(image[name] for image in seen), 0).tolist() for name in seen[0]}


def _worth_quantising(graph: PixelGraph) -> Iterator[tuple[str, nn.Module]]:
    layers = [(n, m) for n, m in graph.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    for name, layer in layers[: None if graph.head is None else -1]:  # the last gives coordinates
        if isinstance(layer, nn.Linear):
            worth_it = layer.weight.numel() > _LARGE_MATRIX or name.startswith("trunk.encoder.")
        elif layer is layers[0][1]:
            worth_it = layer.kernel_size == (7, 7)  # smaller first layers are little work
        else:
            # One convolutional head is a hundredth of the work, and in int8 costs a point of mAP.
            # An ensemble is more work, and averages the rounding out.
            is_bulk = layer.kernel_size == (3, 3) or name.endswith(".fine.0")
            in_ensemble = is_bulk and isinstance(graph.head, Ensemble)
            worth_it = layer.groups == 1 and (name.startswith("trunk.") or in_ensemble)
        if worth_it:
            yield name, layer


def quantise(graph: PixelGraph, calibration: Ranges) -> Any:
    """The graph as an OpenVINO model for one image: 8-bit inputs, and 8-bit weights per channel."""
    from pipeline.detectors.quiet_openvino import openvino

    def round_input(low: float, high: float, _layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        low = min(low, 0)
        step = max(high - low, 1e-6) / 255
        return torch.fake_quantize_per_tensor_affine(
            inputs[0], step, min(round(-low / step), 255), 0, 255
        )

    side = graph.processing.side
    dtype = torch.uint8 if graph.processing.resize == "bilinear" else torch.float32
    example = torch.zeros(1, side, side, 3, dtype=dtype)
    with ExitStack() as hooks, warnings.catch_warnings(action="ignore"), torch.no_grad():
        for name, (low, high) in calibration.items():
            hook = partial(round_input, low, high)
            hooks.enter_context(graph.get_submodule(name).register_forward_pre_hook(hook))
        traced = torch.jit.trace(graph, example, check_trace=False)
        model = openvino.convert_model(traced, example_input=example, input=[list(example.shape)])
    for node in model.get_ordered_ops():
        if node.get_type_name() in ("Convolution", "MatMul"):
            _finish_layer(node)
    return model


def _finish_layer(layer: Any) -> None:
    from pipeline.detectors.quiet_openvino import ops

    rounding, weights = (layer.input_value(port).get_node() for port in (0, 1))
    if rounding.get_type_name() == "Transpose":  # the converter moves these past the rounding
        rounding = rounding.input_value(0).get_node()
    if rounding.get_type_name() != "FakeQuantize" or weights.get_type_name() != "Constant":
        return
    # Residual connections take the rounded values too, or each block would also write floats.
    for consumer in rounding.input_value(0).get_target_inputs():
        if (layer.get_type_name(), consumer.get_node().get_type_name()) == ("Convolution", "Add"):
            consumer.replace_source_output(rounding.output(0))
    low, high = (rounding.input_value(port).get_node().get_data().item() for port in (1, 2))
    integers, steps = round_weights(weights.get_data(), low, high)
    restored = ops.multiply(ops.convert(ops.constant(integers), "f32"), ops.constant(steps))
    layer.input(1).replace_source_output(restored.output(0))


def int8_detector(model: ModelFile) -> Any:
    return quantise(detector(load_network(model)), model.card.calibration)
