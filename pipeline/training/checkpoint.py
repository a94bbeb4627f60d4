"""Where a run has got to, stored as safetensors so that resuming never unpickles anything."""

import json
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from pipeline import storage
from pipeline.storage.documents import check_version
from pipeline.training.loop import Learner

FORMAT_VERSION = 1


@dataclass
class Standing:
    #: One entry per finished epoch: `losses`, `map`, and `ap` and `truths` by class.
    history: list[dict[str, Any]] = field(default_factory=list)
    best: dict[str, Tensor] = field(default_factory=dict)

    @property
    def best_epoch(self) -> int:
        """From 0. Of equal epochs, the last."""
        return max(range(len(self.history)), key=lambda e: (self.history[e]["map"], e))

    def record(self, epoch: dict[str, Any], learner: Learner) -> None:
        self.history.append(epoch)
        if self.best_epoch == len(self.history) - 1:
            self.best = {k: v.to("cpu", copy=True) for k, v in learner.learnt_state().items()}


def save_checkpoint(uri: str, learner: Learner, standing: Standing) -> None:
    progress = json.dumps({"format_version": FORMAT_VERSION, "history": standing.history})
    tensors = {"progress": torch.frombuffer(bytearray(progress.encode()), dtype=torch.uint8)}
    parts = {"weights": learner.learnt_state(), "best": standing.best}
    parts |= {f"optimiser{i}": s for i, s in learner.optimiser.state_dict()["state"].items()}
    for part, named in parts.items():
        tensors |= {f"{part}/{name}": values.cpu().contiguous() for name, values in named.items()}
    storage.write(uri, safetensors.torch.save(tensors))


def restore_checkpoint(uri: str, learner: Learner) -> Standing:
    if storage.stat(uri) is None:
        return Standing()
    tensors = safetensors.torch.load(storage.read(uri))
    progress = json.loads(tensors.pop("progress").numpy().tobytes())
    check_version(uri, progress["format_version"], FORMAT_VERSION)
    parts: dict[str, dict[str, Tensor]] = {}
    for key, values in tensors.items():
        part, _, name = key.partition("/")
        parts.setdefault(part, {})[name] = values

    learner.network.load_state_dict(parts["weights"], strict=False)
    state = learner.optimiser.state_dict()
    parameters = [p for group in learner.optimiser.param_groups for p in group["params"]]
    for index, parameter in enumerate(parameters):
        # A fused optimiser needs its state in the same memory order as the parameter.
        state["state"][index] = {
            name: torch.empty_like(parameter).copy_(values) if values.ndim else values
            for name, values in parts.get(f"optimiser{index}", {}).items()
        }
    learner.optimiser.load_state_dict(state)
    return Standing(progress["history"], parts["best"])
