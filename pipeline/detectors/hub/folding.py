"""Folding batch norm into convolutions, in networks that torch.fx cannot trace."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


@torch.no_grad()
def fold_batch_norms(network: nn.Module, probe: Callable[[], Tensor]) -> bool:
    """Fold each norm that directly follows a convolution, and say whether the answer survived.

    `probe` runs the network on one input. It shows which layers follow which, but not whether
    something else reads a convolution's output too, so it is run again as a check.
    """
    norms = {name: part for name, part in network.named_modules() if _is_batch_norm(part)}
    if not norms:
        return True
    latest: list[Any] = [None, None]
    pairs: dict[str, nn.Conv2d] = {}

    def after_convolution(layer: nn.Module, _inputs: object, output: Tensor) -> None:
        latest[:] = layer, output

    def before_norm(name: str, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0] is latest[1]:
            pairs[name] = latest[0]

    with ExitStack() as hooks:
        for layer in network.modules():
            if type(layer) is nn.Conv2d:
                hooks.enter_context(layer.register_forward_hook(after_convolution))
        for name, norm in norms.items():
            hooks.enter_context(norm.register_forward_pre_hook(partial(before_norm, name)))
        before = probe()
    for name, convolution in pairs.items():
        _fold(convolution, norms[name])
        network.set_submodule(name, nn.Identity())
    return torch.allclose(probe(), before, atol=1e-3)


def _is_batch_norm(layer: nn.Module) -> bool:
    """Each transformers model has a frozen kind of its own. Subclasses may add an activation."""
    return type(layer) is nn.BatchNorm2d or type(layer).__name__.endswith("FrozenBatchNorm2d")


def _fold(convolution: nn.Conv2d, norm: Any) -> None:
    convolution.weight, convolution.bias = nn.utils.fuse_conv_bn_weights(
        convolution.weight,
        convolution.bias,
        norm.running_mean,
        norm.running_var,
        getattr(norm, "eps", 1e-5),
        norm.weight,
        norm.bias,
    )
