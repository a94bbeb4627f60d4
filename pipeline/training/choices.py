"""Filling in the settings that the user left open, from the data and the device."""

import math
from dataclasses import replace
from typing import Any, Literal

from pipeline.training.dataset import Dataset
from pipeline.training.settings import DEFAULT_INPUT_SIZE, TrainSettings
from pipeline.yolov1.files import ModelFile

_LEAST_INPUT, _MOST_INPUT = 256, 768
_OBJECT_PIXELS = 48  # what an object's side should come to in the network's input
_SMALL_PIXELS = 40  # objects under this need the fine grid
_LEAST_COARSE_INPUT = 384  # below this, the coarse grid has too few cells
_CROWDED = 5  # objects in the average image
_GPU_STAGES = 4  # from layer2 on, as DETR itself was trained
_CACHED_VIEWS, _STUDENT_VIEWS = 12_000, 3600  # over all images
_PYRAMID_PIXELS = 2_400_000_000  # over all views, whose features then take 16 GB
_PYRAMID_RATE = 0.006
_FEW_IMAGES = 2000
_ENSEMBLE = 3


def choose_settings(
    asked: TrainSettings,
    images: Dataset,
    parent: ModelFile | None,
    *,
    on_gpu: bool = False,
    for_speed: bool = False,
) -> TrainSettings:
    """`asked` with its gaps filled. A student is chosen `for_speed`, any other for accuracy."""
    settings = _filled(asked, recipe=(parent and parent.card.recipe) or "tuned")
    if settings.head == "pyramid":
        settings = _filled(settings, stride=16)
    if settings.recipe == "paper":
        return fixed_settings(settings, images, parent)

    if not parent and settings.architecture in (None, "detr"):
        settings = _filled(settings, input_size=_input_size(images, for_speed))
        settings = _filled(settings, stride=_stride(images, settings.input_size or 0))
        settings = _filled(settings, head="pyramid" if settings.stride == 16 else "plain")
    if on_gpu and settings.has_pretrained_trunk and not (parent or settings.head_only):
        settings = _filled(settings, unfreeze=_GPU_STAGES if settings.stride else 2)
    if settings.stride and not (parent or settings.unfreeze or for_speed):
        settings = _filled(settings, ensemble=_ENSEMBLE)

    views = _views(images, for_speed)
    if settings.head == "pyramid" and settings.input_size:
        views = min(views, max(2, _PYRAMID_PIXELS // settings.input_size**2 // len(images)))
        if are_few(images) and not settings.unfreeze:
            settings = _filled(settings, learning_rate=_PYRAMID_RATE)
    settings = _filled(settings, batch_size=_batch_size(images), views=views)
    if is_gentle(settings, parent):
        rate = 0.002 * min(max(len(images) / 2000, 0.05), 0.5)
        return _filled(settings, epochs=_epochs(settings, images, 300, 20, 40), learning_rate=rate)
    # A pyramid's steps are dear, and further heads gain more than further steps.
    has_pyramids = settings.head == "pyramid" and (settings.ensemble or 1) > 1
    wanted = 1000 if for_speed else 1500 if has_pyramids else 2000
    return _filled(settings, epochs=_epochs(settings, images, wanted, 50 if on_gpu else 20, 150))


def fixed_settings(
    asked: TrainSettings, images: Dataset, parent: ModelFile | None
) -> TrainSettings:
    """The `paper` recipe's defaults, and those of any training folder at format version 1."""
    settings = _filled(asked, recipe=(parent and parent.card.recipe) or "tuned")
    if not parent and settings.architecture in (None, "detr"):
        pixels = images.object_size * (settings.input_size or DEFAULT_INPUT_SIZE)
        settings = _filled(settings, stride=16 if pixels < _SMALL_PIXELS else 32)
    if settings.recipe == "paper":
        return _filled(settings, batch_size=64, epochs=135, views=_views(images))
    settings = _filled(settings, batch_size=_batch_size(images), views=_views(images))
    return _filled(settings, epochs=_epochs(settings, images, 2000, 20, 150))


def is_gentle(settings: TrainSettings, parent: ModelFile | None) -> bool:
    """Whether a whole trained head is being adjusted. Changing recipe starts its output afresh."""
    return bool(parent and settings.recipe == "tuned" and parent.spec.activation == "logistic")


def are_few(images: Dataset) -> bool:
    """Whether a pyramid needs help to learn from these images without overfitting them."""
    return len(images) <= _FEW_IMAGES


def is_dense(images: Dataset, side: int) -> bool:
    """Whether the objects are small at this input size, or crowded."""
    are_small = images.object_size * min(side, DEFAULT_INPUT_SIZE) < _SMALL_PIXELS
    return are_small or images.objects >= _CROWDED * len(images)


def _filled(settings: TrainSettings, **values: Any) -> TrainSettings:
    return replace(settings, **{k: v for k, v in values.items() if getattr(settings, k) is None})


def _input_size(images: Dataset, for_speed: bool) -> int:
    # A student may go far smaller, so there the smaller objects decide, not the typical ones.
    size = images.small_object_size if for_speed else images.object_size
    least = _LEAST_INPUT if for_speed else DEFAULT_INPUT_SIZE
    wanted = min(_OBJECT_PIXELS / size, images.image_side, _MOST_INPUT)
    return max(least, 32 * math.ceil(wanted / 32))


def _stride(images: Dataset, side: int) -> Literal[16, 32]:
    return 16 if is_dense(images, side) or side < _LEAST_COARSE_INPUT else 32


def _batch_size(images: Dataset) -> int:
    """A small data set gets enough steps from smaller batches, and from more passes."""
    return min(max(4, len(images) // 50), 16)


def _views(images: Dataset, for_speed: bool = False) -> int:
    return min(
        max((_STUDENT_VIEWS if for_speed else _CACHED_VIEWS) // len(images), 2),
        16 if for_speed else 8,
    )


def _epochs(settings: TrainSettings, images: Dataset, steps: int, least: int, most: int) -> int:
    """Enough to take that many steps, within limits."""
    per_epoch = max(1, len(images) // (settings.batch_size or 1))
    return min(max(least, math.ceil(steps / per_epoch)), most)
