"""The two ways to train: the paper's, and one tuned for pretrained trunks and small data sets."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.training.augment import View, paper_view, tuned_view
from pipeline.training.stream import Augmenter
from pipeline.yolov1.grid import Targets
from pipeline.yolov1.losses import paper_loss, tuned_loss
from pipeline.yolov1.spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class Recipe:
    loss: Callable[[Tensor, Targets, ModelSpec], dict[str, Tensor]]
    radius: float  # in cells: how far from its centre an object is learnt
    learn_difficult: bool
    draw_view: Callable[[np.random.Generator], View]
    optimiser: Callable[[list[dict[str, Any]]], torch.optim.Optimizer]
    weight_decay: float
    learning_rate: Callable[[int, bool], float]  # the peak, by batch size and if pretrained
    schedule: Callable[[float], float]  # the share of the peak, by the share of training done

    def augmenter(self, spec: ModelSpec) -> Augmenter:
        return Augmenter(spec, self.draw_view, self.radius, self.learn_difficult)


def _one_cycle(done: float) -> float:
    if done < 0.15:
        return 0.04 + 0.96 * done / 0.15
    return (1 + math.cos(math.pi * (done - 0.15) / 0.85)) / 2


def _paper_steps(done: float) -> float:
    """From a tenth up to the peak; a tenth again after 75 of 135 epochs, a hundredth after 105."""
    epoch = 135 * done
    if epoch < 5:
        return 0.1 + 0.9 * epoch / 5
    return 1 if epoch < 75 else 0.1 if epoch < 105 else 0.01


def _paper_rate(batch: int, pretrained: bool) -> float:
    """The paper's 0.01 is for batches of 64, and for Darknet, which differentiates half the loss.

    It is also for a trunk trained on ImageNet. From random weights, the loss blows up at that rate.
    """
    return 0.005 * min(batch / 64, 1) * (1 if pretrained else 0.25)


RECIPES = {
    "tuned": Recipe(
        loss=tuned_loss,
        radius=1.5,
        learn_difficult=True,
        draw_view=tuned_view,
        optimiser=partial(torch.optim.AdamW, fused=True),
        weight_decay=0.05,
        learning_rate=lambda _batch, _pretrained: 0.002,
        schedule=_one_cycle,
    ),
    "paper": Recipe(
        loss=paper_loss,
        radius=0,
        learn_difficult=False,  # each would take the only cell of an object that is scored
        draw_view=paper_view,
        optimiser=partial(torch.optim.SGD, momentum=0.9, fused=True),
        weight_decay=0.001,  # the paper's 0.0005, for a rate that is half of Darknet's
        learning_rate=_paper_rate,
        schedule=_paper_steps,
    ),
}
