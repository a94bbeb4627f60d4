"""What a user can ask of a training run."""

from dataclasses import dataclass
from typing import Literal

from pipeline.core.errors import UsageError

RecipeName = Literal["tuned", "paper"]
HeadName = Literal["plain", "pyramid"]
DEFAULT_INPUT_SIZE = 448
MOST_HEADS = 16
_PAPER_NETWORKS = ("yolov1", "yolov1-tiny")


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """None means "what suits the recipe, the data or the model being fine-tuned"."""

    recipe: RecipeName | None = None
    architecture: str | None = None
    input_size: int | None = None
    stride: int | None = None
    head: HeadName | None = None
    ensemble: int | None = None
    tile: int | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    unfreeze: int | None = None
    views: int | None = None
    pretrained: bool = True
    seed: int = 0
    name: str | None = None
    head_only: bool = False
    accept_model_labels: bool = False

    @property
    def has_pretrained_trunk(self) -> bool:
        return self.pretrained and self.architecture not in _PAPER_NETWORKS

    def __post_init__(self) -> None:
        if self.recipe not in (None, "tuned", "paper"):
            raise UsageError(f"--recipe is {self.recipe!r}. Use tuned or paper.")
        for name in ("input_size", "epochs", "batch_size", "learning_rate", "views", "ensemble"):
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise UsageError(f"--{name.replace('_', '-')} is {value}. It must be above 0.")
        if self.stride not in (None, 16, 32):
            raise UsageError(f"--stride is {self.stride}. Use 32, or 16 for small objects.")
        if self.stride and self.architecture not in (None, "detr"):
            raise UsageError(f"{self.architecture} has only one grid. Leave --stride out.")
        if self.tile and self.tile < 64:
            raise UsageError(f"--tile is {self.tile}. Give a tile's side in pixels, at least 64.")
        if self.head not in (None, "plain", "pyramid"):
            raise UsageError(f"--head is {self.head!r}. Use plain or pyramid.")
        if self.head == "pyramid" and (
            self.stride == 32 or self.architecture not in (None, "detr")
        ):
            raise UsageError("--head pyramid is for the detr trunk at --stride 16. Leave it out.")
        if (self.ensemble or 1) > MOST_HEADS:
            raise UsageError(f"--ensemble is {self.ensemble}. Use at most {MOST_HEADS} heads.")
        if (self.ensemble or 1) > 1 and self.architecture in _PAPER_NETWORKS:
            raise UsageError(f"{self.architecture} has one head. Leave --ensemble out.")
        if (self.unfreeze or 0) < 0 or self.seed < 0:
            raise UsageError("--unfreeze and --seed cannot be negative.")
        if self.input_size and (self.input_size % 32 or not 64 <= self.input_size <= 1280):
            raise UsageError(
                f"--input-size is {self.input_size}. Use a multiple of 32 from 64 to 1280."
            )
