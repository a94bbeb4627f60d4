"""The optimisation itself: one object that takes steps, alone or among data-parallel peers."""

import copy
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipeline.core.boxes import Array
from pipeline.core.errors import LookonceError
from pipeline.detectors.graph import as_network_input
from pipeline.training import peers
from pipeline.training.muon import MuonAdamW
from pipeline.training.recipes import RECIPES
from pipeline.training.retention import retention_loss
from pipeline.yolov1.grid import Targets
from pipeline.yolov1.networks import Network

MAX_GRADIENT_NORM = 35.0
PRETRAINED_RATE = 0.05  # a pretrained trunk learns this much more slowly than the head
_AVERAGED_SHARE = 0.05  # of all steps: how far back the moving average reaches


class Batch(NamedTuple):
    inputs: Tensor  # uint8 pixels [N, side, side, 3], or trunk features [N, channels, S, S]
    targets: Targets

    @classmethod
    def of(cls, columns: Iterable[Array]) -> "Batch":
        pixels, *targets = map(torch.tensor, columns)
        return cls(pixels, Targets(*targets))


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
    mosaic: bool = False
    balanced: bool = False  # whether cached images that show rare classes come more often
    moving_average: bool = False  # whether it is an average of recent weights that is kept
    muon: bool = False  # for the head's hidden convolutions
    gentle: bool = False  # the head is already trained, so its batch norm stays frozen too
    unshown: tuple[int, ...] = ()  # classes to learn from the starting model, for want of labels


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
        groups = self._parameter_groups()
        self.optimiser = MuonAdamW(groups) if schedule.muon else self._recipe.optimiser(groups)
        self._running: nn.Module = network.head if cached else network
        self._start = copy.deepcopy(self._running).eval() if schedule.unshown else None
        self._module = peers.averaging_gradients(self._running)
        self.average = self.snapshot(device) if schedule.moving_average else {}

        on_gpu = device.type == "cuda"
        has_bf16 = not on_gpu or torch.cuda.is_bf16_supported(including_emulation=False)
        mixed = on_gpu or (cached and schedule.recipe == "tuned" and _cpu_has_bf16())
        half = torch.bfloat16 if has_bf16 else torch.float16
        self.feature_type = half if mixed else torch.float32
        self._autocast = torch.autocast(device.type, half, mixed)
        self._scaler = torch.GradScaler(device.type, enabled=not has_bf16)

    def train_epoch(
        self, epoch: int, batches: Iterable[Batch], on_step: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        """Returns each loss term's mean. Dropout is seeded by epoch, so a resumed run repeats."""
        torch.manual_seed(hash((self.schedule.seed, epoch, peers.rank())))
        self.network.train(not self.schedule.gentle)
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
        spec, targets = self.network.spec, batch.targets.to(self.device)
        grid, terms = self._run(self._module, batch.inputs), {}
        if (heads := len(grid) // len(batch.inputs)) > 1:  # see `Ensemble`
            targets = Targets(*(torch.cat([field] * heads) for field in targets))
        if self._start:
            with torch.no_grad():
                before = self._run(self._start, batch.inputs)
            terms["retention"], targets = retention_loss(
                grid, before, targets, spec, self.schedule.unshown
            )
        terms |= self._recipe.loss(grid, targets, spec)
        self.optimiser.zero_grad()
        self._scaler.scale(torch.stack(list(terms.values())).sum()).backward()
        self._scaler.unscale_(self.optimiser)
        nn.utils.clip_grad_norm_(self._running.parameters(), MAX_GRADIENT_NORM)
        self._scaler.step(self.optimiser)
        self._scaler.update()
        if self.average:
            self._update_average()
        return {name: term.detach() for name, term in terms.items()}

    @torch.no_grad()
    def predict(self, inputs: Tensor) -> Tensor:
        return self._run(self._running, inputs)

    def seconds_per_step(self, one_input: Tensor) -> float:
        """Time the passes of a step, and leave the weights as they are."""
        inputs = torch.stack([one_input] * (self.schedule.batch_size // peers.count()))
        if self._cached:
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        learning = [p for p in self._running.parameters() if p.requires_grad]
        for _ in range(2):  # the first pass chooses its kernels
            started = time.monotonic()
            loss = self._run(self._running, inputs).float().sum()
            torch.autograd.grad(loss, learning)[0].sum().item()
        return time.monotonic() - started

    def learnt_state(self) -> dict[str, Tensor]:
        """The weights and statistics that training changes."""
        parts = [self.network.head, *self._learning]
        prefixes = tuple(f"{name}." for name, m in self.network.named_modules() if m in parts)
        return {k: v for k, v in self.network.state_dict().items() if k.startswith(prefixes)}

    def snapshot(self, device: torch.device | str = "cpu") -> dict[str, Tensor]:
        return {name: values.to(device, copy=True) for name, values in self.learnt_state().items()}

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Give the network the moving average of its weights for a while, if one is kept."""
        latest = self.snapshot(self.device) if self.average else {}
        self.network.load_state_dict(self.average, strict=False)
        yield
        self.network.load_state_dict(latest, strict=False)

    def _run(self, module: nn.Module, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self.device, non_blocking=True)
        with self._autocast:
            return module(inputs if self._cached else as_network_input(inputs))

    def _update_average(self) -> None:
        weight = min(
            1, 1 / (_AVERAGED_SHARE * self.schedule.epochs * self.schedule.steps_per_epoch)
        )
        latest = {k: v for k, v in self.learnt_state().items() if v.is_floating_point()}
        torch._foreach_lerp_([self.average[name] for name in latest], list(latest.values()), weight)

    def _parameter_groups(self) -> list[dict[str, Any]]:
        trunk_rate = PRETRAINED_RATE if self.schedule.pretrained else 1
        groups: list[dict[str, Any]] = []
        hidden = []
        if self.schedule.muon:
            last = {layer.weight for layer in self.network.output_layers()}
            hidden = [p for p in self.network.head.parameters() if p.ndim > 1 and p not in last]
            fast = self.device.type == "cpu" and _cpu_has_bf16()
            groups.append(
                {
                    "params": hidden,
                    "peak": self.schedule.learning_rate,
                    "weight_decay": self._recipe.weight_decay,
                    "muon": torch.bfloat16 if fast else torch.float32,
                }
            )
        rest = set(self.network.parameters()) - set(hidden)
        for part, rate in ((self.network.head, 1), (self.network.trunk, trunk_rate)):
            for decays in (True, False):  # biases and norm scales are spared
                chosen = [
                    p
                    for p in part.parameters()
                    if p in rest and p.requires_grad and (p.ndim > 1) == decays
                ]
                groups.append(
                    {
                        "params": chosen,
                        "peak": rate * self.schedule.learning_rate,
                        "weight_decay": self._recipe.weight_decay if decays else 0,
                    }
                )
        return [group for group in groups if group["params"]]


def _cpu_has_bf16() -> bool:
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
