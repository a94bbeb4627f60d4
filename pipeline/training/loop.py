"""The optimisation itself: one object that takes steps, alone or among data-parallel peers."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipeline.core.boxes import Array
from pipeline.core.errors import LookonceError
from pipeline.detectors.graph import as_network_input
from pipeline.training import peers
from pipeline.training.recipes import RECIPES
from pipeline.yolov1.grid import Targets
from pipeline.yolov1.networks import Network

MAX_GRADIENT_NORM = 35.0
PRETRAINED_RATE = 0.05  # a pretrained trunk learns this much more slowly than the head


class Batch(NamedTuple):
    inputs: Tensor  # uint8 pixels [N, side, side, 3], or trunk features [N, channels, S, S]
    targets: Targets

    @classmethod
    def of(cls, columns: Mapping[str, Array]) -> "Batch":
        targets = Targets(*(torch.tensor(columns[name]) for name in Targets._fields))
        return cls(torch.tensor(columns["pixels"]), targets)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    recipe: str
    epochs: int
    steps_per_epoch: int
    batch_size: int  # over all workers
    learning_rate: float
    unfreeze: int  # how many of the trunk's last stages learn
    pretrained: bool  # if so, the trunk's batch norm stays frozen
    seed: int = 0


class Learner:
    """With `cached`, batches hold trunk features and only the head runs."""

    def __init__(
        self, network: Network, schedule: Schedule, device: torch.device, cached: bool = False
    ) -> None:
        self.network, self.schedule, self.device, self._cached = network, schedule, device, cached
        self._recipe = RECIPES[schedule.recipe]
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        network.trunk.requires_grad_(False)
        self._learning = network.stages()[::-1][: schedule.unfreeze]
        for stage in self._learning:
            stage.requires_grad_(True)
        self.optimiser = self._recipe.optimiser(self._parameter_groups())
        self._module = peers.averaging_gradients(network.head if cached else network)
        on_gpu = device.type == "cuda"
        has_bf16 = not on_gpu or torch.cuda.is_bf16_supported(including_emulation=False)
        self._autocast = torch.autocast(
            device.type, torch.bfloat16 if has_bf16 else torch.float16, on_gpu
        )
        self._scaler = torch.GradScaler(device.type, enabled=not has_bf16)

    def train_epoch(
        self, epoch: int, batches: Iterable[Batch], on_step: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        """Returns each loss term's mean. Dropout is seeded by epoch, so a resumed run repeats."""
        torch.manual_seed(hash((self.schedule.seed, epoch, peers.rank())))
        self.network.train()
        self.network.trunk.train(not self.schedule.pretrained)
        terms: list[dict[str, Tensor]] = []
        for step, batch in enumerate(batches):
            done = (epoch + step / self.schedule.steps_per_epoch) / self.schedule.epochs
            terms.append(self.step(batch, done))
            on_step()
        peers.average_statistics(self.network)
        self.network.eval()

        means: Counter[str] = Counter()
        steps = peers.all_gather([{name: t.item() for name, t in step.items()} for step in terms])
        for step_terms in steps:
            means.update({name: value / len(steps) for name, value in step_terms.items()})
        if not all(values.isfinite().all() for values in self.learnt_state().values()):
            raise LookonceError(
                f"Training diverged in epoch {epoch + 1}, and its weights were not saved. "
                "Train into a new folder with a lower --learning-rate."
            )
        return dict(means)

    def step(self, batch: Batch, done: float) -> dict[str, Tensor]:
        for group in self.optimiser.param_groups:
            group["lr"] = group["peak"] * self._recipe.schedule(done)
        inputs = batch.inputs.to(self.device, non_blocking=True)
        with self._autocast:
            grid = self._module(inputs.float() if self._cached else as_network_input(inputs))
        terms = self._recipe.loss(grid, batch.targets.to(self.device), self.network.spec)
        self.optimiser.zero_grad()
        self._scaler.scale(torch.stack(list(terms.values())).sum()).backward()
        self._scaler.unscale_(self.optimiser)
        nn.utils.clip_grad_norm_(self.network.parameters(), MAX_GRADIENT_NORM)
        self._scaler.step(self.optimiser)
        self._scaler.update()
        return {name: term.detach() for name, term in terms.items()}

    def learnt_state(self) -> dict[str, Tensor]:
        """The weights and statistics that training changes."""
        parts = [self.network.head, *self._learning]
        prefixes = tuple(f"{name}." for name, m in self.network.named_modules() if m in parts)
        return {k: v for k, v in self.network.state_dict().items() if k.startswith(prefixes)}

    def _parameter_groups(self) -> list[dict[str, Any]]:
        trunk_rate = PRETRAINED_RATE if self.schedule.pretrained else 1
        groups = []
        for part, rate in ((self.network.head, 1), (self.network.trunk, trunk_rate)):
            for decays in (True, False):  # biases and norm scales are spared
                chosen = [
                    p for p in part.parameters() if p.requires_grad and (p.ndim > 1) == decays
                ]
                groups.append(
                    {
                        "params": chosen,
                        "peak": rate * self.schedule.learning_rate,
                        "weight_decay": self._recipe.weight_decay if decays else 0,
                    }
                )
        return [group for group in groups if group["params"]]
