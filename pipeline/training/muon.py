"""AdamW, with Muon's update (Jordan et al., 2024) for the groups that ask for it."""

from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_QUINTIC, _ITERATIONS = (3.4445, -4.775, 2.0315), 5
_ADAM_SIZE = 0.2  # the root mean square of a typical Adam step, so that one rate serves both


class MuonAdamW(torch.optim.AdamW):
    """A group with a `muon` type steps along its momentum with all singular values set to 1.

    torch's own Muon takes no convolutions.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weights in group["params"] if group.get("muon") else ():
                state, gradient = self.state[weights], weights.grad
                state.setdefault("step", torch.tensor(0.0))  # Adam expects one when it loads
                momentum = state.setdefault("momentum", torch.zeros_like(weights))
                momentum.lerp_(gradient, 1 - _MOMENTUM)
                matrix = gradient.lerp(momentum, _MOMENTUM).flatten(1).to(group["muon"])
                size = group["lr"] * _ADAM_SIZE * max(matrix.shape) ** 0.5
                weights.mul_(1 - group["lr"] * group["weight_decay"])
                weights.sub_(orthogonalised(matrix).view(weights.shape), alpha=size)
                weights.grad = None  # so Adam passes over it
        return super().step(closure)


def orthogonalised(matrix: Tensor) -> Tensor:
    """Roughly U @ V.T of the matrix's SVD, by Newton-Schulz iteration. Fastest on wide ones."""
    a, b, c = _QUINTIC
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = a * matrix + (b * gram + c * gram @ gram) @ matrix
    return matrix
