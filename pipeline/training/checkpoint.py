"""A run's state, stored as safetensors so that resuming never unpickles anything."""

import json

import safetensors.torch
import torch
from torch import Tensor

from pipeline import storage
from pipeline.storage.documents import check_version
from pipeline.training.loop import Learner
from pipeline.training.standing import Standing

FORMAT_VERSION = 2  # 2 added the starting model's score and the moving average


def save_checkpoint(uri: str, learner: Learner, standing: Standing) -> None:
    progress = json.dumps(
        {"format_version": FORMAT_VERSION, "history": standing.history, "start": standing.start}
    )
    tensors = {"progress": torch.frombuffer(bytearray(progress.encode()), dtype=torch.uint8)}
    parts = {"weights": learner.learnt_state(), "best": standing.best, "average": learner.average}
    parts |= {f"optimiser{i}": s for i, s in learner.optimiser.state_dict()["state"].items()}
    for part, named in parts.items():
        tensors |= {f"{part}/{name}": values.cpu().contiguous() for name, values in named.items()}
    storage.write(uri, safetensors.torch.save(tensors))


def restore_checkpoint(uri: str, learner: Learner, standing: Standing) -> None:
    if storage.stat(uri) is None:
        return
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
    for name, values in parts.get("average", {}).items():
        learner.average[name].copy_(values)
    standing.history, standing.best = progress["history"], parts["best"]
    standing.start = progress.get("start")
