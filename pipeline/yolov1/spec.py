"""Everything about a model but its weights. Needs no torch, so a driver can read it quickly."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pipeline.core.pictures import ResizeRule

#: `linear` is Darknet's. `logistic` squashes sizes and confidences, and takes a softmax of classes.
Activation = Literal["linear", "logistic"]

#: `auto` uses int8 only for a model measured to lose no more mAP than this, in 0-1.
MAX_INT8_LOSS = 0.005


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    #: How to build the network. `kind` is `detr`, `timm` or `darknet`; see `networks.py`.
    architecture: dict[str, Any]
    classes: tuple[str, ...]
    input_size: int
    grid: int  # S
    boxes: int  # B
    activation: Activation = "logistic"
    resize: ResizeRule = "bilinear"
    nms_iou: float = 0.5
    voting_iou: float | None = None  # see `nms.voted`

    @property
    def depth(self) -> int:
        """Values per cell: B times (x, y, root width, root height, confidence), then C classes."""
        return 5 * self.boxes + len(self.classes)

    @property
    def ensemble(self) -> int:
        """How many heads the grid is the mean of."""
        return self.architecture.get("ensemble", 1)


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    """What is known of a model's making. Changing it does not change the model's identity."""

    name: str
    recipe: str | None = None
    #: The range of the input of each layer that int8 quantises, by module name.
    calibration: dict[str, list[float]] = field(default_factory=dict)
    #: VOC07 mAP in 0-1 on held-out images, by precision.
    accuracy: dict[str, float] = field(default_factory=dict)
    #: In place of `accuracy`: the same measure against a teacher's boxes.
    agreement: dict[str, float] = field(default_factory=dict)
    validation_images: int = 0
    #: How much lower mAP is in int8 than in fp32. Without it, `accuracy` tells.
    int8_loss: float | None = None
    tile: int | None = None  # the side of the tiles that it learnt from, and so runs on
    teacher: str | None = None  # its id
    prompts: dict[str, str] = field(default_factory=dict)  # the teacher's, by class

    @property
    def int8_is_safe(self) -> bool:
        loss = self.int8_loss
        if loss is None and {"fp32", "int8"} <= self.accuracy.keys():
            loss = self.accuracy["fp32"] - self.accuracy["int8"]
        return bool(self.calibration) and loss is not None and loss <= MAX_INT8_LOSS
