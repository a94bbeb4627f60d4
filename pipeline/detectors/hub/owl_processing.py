"""What happens on either side of an OWL image tower, as in transformers' processors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from pipeline.core.boxes import Array, extent
from pipeline.core.errors import UsageError
from pipeline.core.pictures import Geometry, Picture
from pipeline.core.records import Detections
from pipeline.detectors.hub.snapshot import Snapshot
from pipeline.detectors.processing import Processing
from pipeline.yolov1.nms import survivors, to_detections

if TYPE_CHECKING:
    from torch import Tensor

NMS_IOU = 0.5
#: Of an image's (box, name) pairs, the best go on to suppression. So its time is bounded.
MOST_CANDIDATES = 1000
_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True, kw_only=True)
class TowerShape:
    """A snapshot's settings, with transformers' defaults for those that it leaves out."""

    side: int
    patch: int
    layers: int
    heads: int
    activation: str
    epsilon: float
    pads: bool  # to a square, at the right and bottom; or else the picture is stretched
    resample: Image.Resampling
    mean: Sequence[float]
    std: Sequence[float]

    @classmethod
    def of(cls, snapshot: Snapshot) -> "TowerShape":
        tower, images = snapshot.config.get("vision_config", {}), snapshot.image_settings
        is_v2 = snapshot.model_type == "owlv2"
        side = tower.get("image_size", 768)
        if not isinstance(side, int):
            raise UsageError(f"{snapshot} has an image_size of {side}. Only one number works.")
        return cls(
            side=side,
            patch=tower.get("patch_size", 16 if is_v2 else 32),
            layers=tower.get("num_hidden_layers", 12),
            heads=tower.get("num_attention_heads", 12),
            activation=tower.get("hidden_act", "quick_gelu"),
            epsilon=tower.get("layer_norm_eps", 1e-5),
            pads=is_v2 and images.get("do_pad", True),
            resample=Image.Resampling(images.get("resample", 2 if is_v2 else 3)),
            mean=images.get("image_mean", _CLIP_MEAN),
            std=images.get("image_std", _CLIP_STD),
        )

    @property
    def grid(self) -> int:
        return self.side // self.patch


@dataclass(frozen=True)
class OwlProcessing(Processing):
    """For each of M patches, a tower gives the outputs of its heads' last linear layers.

    Those are box offsets [M, 4], embeddings [M, D], and a shift and a scale [M, 1] for the logits.
    """

    shape: TowerShape
    queries: Array  # [C, D], each of length 1

    @property
    def input_shape(self) -> tuple[int, int]:
        return self.shape.side, self.shape.side

    @property
    def prepares_on_device(self) -> bool:
        return not self.shape.pads

    def prepare(self, picture: Picture) -> tuple[Array, Geometry]:
        image, geometry = picture.decode(at_least=self.shape.side)
        if self.shape.pads:
            return np.asarray(self._padded(image)), geometry
        return np.asarray(image.resize(self.input_shape, self.shape.resample)), geometry

    def prepare_batch(self, images: "Tensor") -> "Tensor":
        from torch.nn.functional import interpolate

        mode = "bicubic" if self.shape.resample == Image.Resampling.BICUBIC else "bilinear"
        resized = interpolate(images.float(), self.input_shape, mode=mode, antialias=True)
        return resized.clamp(0, 255).permute(0, 2, 3, 1)

    def finish(self, outputs: Sequence[Array], geometry: Geometry, floor: float) -> Detections:
        offsets, *heads = outputs
        return self._detections(offsets, _logits(heads, self.queries, np), geometry, floor)

    def finish_batch(
        self, outputs: Sequence["Tensor"], geometries: Sequence[Geometry], floor: float
    ) -> list[Detections]:
        """The embeddings, which are large, stay on the device."""
        import torch

        offsets, *heads = outputs
        logits = _logits(heads, offsets.new_tensor(self.queries), torch)
        images = zip(offsets.cpu().numpy(), logits.cpu().numpy(), geometries, strict=True)
        return [self._detections(*image, floor) for image in images]

    def _padded(self, image: Image.Image) -> Image.Image:
        """As if padded and then resized, without the large square that a panorama would need."""
        side, longest = self.shape.side, max(image.size)
        width, height = (min(math.ceil((n + 1) * side / longest), side) for n in image.size)
        seen = 0, 0, width * longest / side, height * longest / side
        edged = image.crop((0, 0, math.ceil(seen[2]), math.ceil(seen[3])))  # black past the edge
        return edged.resize((width, height), self.shape.resample, seen).crop((0, 0, side, side))

    def _detections(
        self, offsets: Array, logits: Array, geometry: Geometry, floor: float
    ) -> Detections:
        scores = _sigmoid(logits).ravel()
        (best,) = np.nonzero(scores >= floor)
        best = best[np.argsort(-scores[best], kind="stable")[:MOST_CANDIDATES]]
        patches, classes = np.divmod(best, len(self.queries))
        centres, sizes = np.hsplit(_sigmoid(offsets[patches] + self._box_bias[patches]), 2)
        boxes = np.hstack([centres - sizes / 2, centres + sizes / 2])
        kept = survivors(boxes, scores[best], classes, NMS_IOU)
        if self.shape.pads:
            boxes = boxes * max(geometry[:2]) / extent(*geometry[:2])
        return to_detections(boxes[kept], scores[best[kept]], classes[kept], geometry)

    @cached_property
    def _box_bias(self) -> Array:
        """In logits, each patch's box at no offset: its own size, around its far corner."""
        grid = self.shape.grid
        row, column = np.indices((grid, grid)).reshape(2, -1) + 1
        cxcywh = np.stack([column, row, np.ones_like(row), np.ones_like(row)], 1) / grid
        return np.log(cxcywh + 1e-4) - np.log1p(1e-4 - cxcywh)


def _logits(heads: Sequence[Any], queries: Any, xp: ModuleType) -> Any:
    embeddings, shift, scale = heads
    lengths = xp.sqrt((embeddings * embeddings).sum(-1))[..., None] + 1e-6
    # NumPy's `@` would start BLAS threads beside ours.
    cosines = xp.einsum("...d,cd->...c", embeddings, queries) / lengths
    return (cosines + shift) * (scale.clip(min=0) + xp.exp(scale.clip(max=0)))  # ELU + 1


def _sigmoid(logits: Array) -> Array:
    return 1 / (1 + np.exp(-logits.clip(min=-80)))
