"""Where a run has got to, and which of its weights it would keep."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from pipeline.training.loop import Learner

START = -1  # in place of an epoch: the model that is being fine-tuned
_LEAST_PATIENCE = 5
_SMALL_SET_MARGIN = 0.02  # on a few images, a smaller gain in mAP is as likely to be a loss


@dataclass
class Standing:
    chooses: bool = True  # whether the validation set is large enough to pick an epoch
    #: One entry per finished epoch: `losses`, `map`, and `ap` and `truths` by class.
    history: list[dict[str, Any]] = field(default_factory=list)
    start: float | None = None  # the mAP of the model that is being fine-tuned
    best: dict[str, Tensor] = field(default_factory=dict)

    @property
    def best_epoch(self) -> int:
        """From 0. Of equal epochs, the last."""
        if not self.chooses:
            return len(self.history) - 1
        return max(range(len(self.history)), key=lambda e: (self.history[e]["map"], e))

    @property
    def kept_epoch(self) -> int:
        """The best epoch, or `START` if that is not shown to be as good as the starting model."""
        if self.start is None:
            return self.best_epoch
        needed = self.start + (0 if self.chooses else _SMALL_SET_MARGIN)
        return self.best_epoch if self.history[self.best_epoch]["map"] >= needed else START

    def record(self, epoch: dict[str, Any], learner: Learner) -> None:
        self.history.append(epoch)
        if self.best_epoch == len(self.history) - 1:
            self.best = learner.snapshot()

    def is_over(self, epochs: int) -> bool:
        """Fine-tuning ends early once a third of its epochs in a row have brought nothing."""
        if self.start is None or not self.chooses or not self.history:
            return len(self.history) >= epochs
        idle = len(self.history) - 1 - self.kept_epoch
        return len(self.history) >= epochs or idle >= max(_LEAST_PATIENCE, epochs // 3)

    def verdict(self) -> str:
        if self.kept_epoch == START:
            return (
                "Fine-tuning brought no clear gain, so the starting model's weights are "
                "kept unchanged. More labelled images, or a larger --val, may help."
            )
        if self.chooses:
            return f"Keeping epoch {self.kept_epoch + 1}."
        return "Keeping the last epoch, since the validation set is too small to choose one."
