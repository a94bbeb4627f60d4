"""Convolutions that add their bias, their shortcut and their ReLU in the same cuDNN kernel.

Apart, each of those is a pass over the whole feature map, and together they cost more than the
convolution.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn


class FusedConvolution(nn.Module):
    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.convolution = convolution

    def forward(self, features: Tensor, shortcut: Tensor | None = None) -> Tensor:
        conv = self.convolution
        rest = conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups
        if shortcut is None:
            return torch.cudnn_convolution_relu(features, conv.weight, *rest)  # type: ignore[arg-type]
        return torch.cudnn_convolution_add_relu(features, conv.weight, shortcut, 1, *rest)  # type: ignore[arg-type]


def fuse_activations(traced: fx.GraphModule) -> None:
    """Rewrite each `relu(conv(x))` and `relu(conv(x) + shortcut)`, in place."""

    def calls(node: Any, kind: type[nn.Module]) -> bool:
        is_call = isinstance(node, fx.Node) and node.op == "call_module"
        return is_call and type(traced.get_submodule(node.target)) is kind

    for relu in [node for node in traced.graph.nodes if calls(node, nn.ReLU)]:
        [source] = relu.args
        conv, shortcut = source.args if source.target is operator.add else (source, None)
        if calls(conv, nn.Conv2d) and len(conv.users) == len(source.users) == 1:
            layer = traced.get_submodule(conv.target)
            if layer.groups == 1:
                if shortcut and calls(shortcut, nn.Conv2d) and len(shortcut.users) == 1:
                    _move_bias(traced.get_submodule(shortcut.target), layer)
                relu.target, relu.args = f"fused_{relu.name}", (conv.args[0], shortcut)
                traced.add_submodule(relu.target, FusedConvolution(layer))  # type: ignore[arg-type]
    traced.graph.eliminate_dead_code()
    traced.recompile()


def _move_bias(shortcut: Any, convolution: Any) -> None:
    """Their outputs are summed, so one bias can serve both, which saves the shortcut a pass."""
    if shortcut.bias is not None and convolution.bias is not None:
        convolution.bias.data += shortcut.bias.data
        shortcut.bias = None
