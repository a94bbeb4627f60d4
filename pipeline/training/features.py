"""A frozen trunk's features for a fixed set of views, computed once and kept on local disk."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.numpy import save
from safetensors.torch import load_file
from torch import Tensor

from pipeline.core.boxes import Array
from pipeline.core.errors import StorageError
from pipeline.core.pictures import network_input
from pipeline.core.records import Sample
from pipeline.core.threads import threaded_map
from pipeline.detectors.cpu import Runner
from pipeline.storage.cache import cache_folder
from pipeline.training.augment import View, deal, view_objects, view_pixels
from pipeline.training.examples import Labelled, labelled, picture
from pipeline.training.loop import Batch
from pipeline.training.recipes import Recipe
from pipeline.yolov1.grid import encode
from pipeline.yolov1.spec import ModelSpec

#: Raise it when a view's pixels change for the same seed, so that stored features are not reused.
VIEWS_VERSION = 2
#: Boxes of cells. Each picture of a batch takes the nth from the picture n places after it.
Pieces = Sequence[Sequence[int]]


class FeatureCache:
    """Files are named by image content and view, so any later run on the same trunk reuses them."""

    def __init__(self, key: str, spec: ModelSpec, recipe: Recipe) -> None:
        self.folder = cache_folder("features") / key
        self._spec, self._recipe = spec, recipe

    def make_room(self, needed: int, limit: int) -> None:
        """Drop other runs' features, the least recently used first, until this run's will fit."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self.folder.touch()
        others = sorted(
            set(self.folder.parent.iterdir()) - {self.folder}, key=_modified, reverse=True
        )
        for folder in others:
            needed += _size(folder)
            if needed > limit:
                shutil.rmtree(folder, ignore_errors=True)

    def fill(
        self,
        samples: Iterable[Sample],
        views: int,
        trunk: Runner,
        threads: int,
        on_image: Callable[[], None],
    ) -> list[Labelled]:
        images = []
        for image in threaded_map(partial(self._store, views=views, trunk=trunk), samples, threads):
            images.append(image)
            on_image()
        return images

    def size(self) -> int:
        return _size(self.folder)

    def missing(self, hashes: Iterable[str], views: int) -> int:
        return sum(not self._path(own, n).exists() for own in hashes for n in range(views))

    def load(
        self,
        images: Iterable[Labelled],
        views: Iterable[int],
        dtype: torch.dtype,
        pieces: Pieces = (),
    ) -> Tensor:
        """Features [N, channels, S, S], channels last in memory."""
        paths = [self._path(image.hash, n) for image, n in zip(images, views, strict=False)]
        try:
            stored = [load_file(path) for path in paths]
        except (OSError, SafetensorError) as error:
            raise StorageError(f"{self.folder} is damaged. Delete it and run again.") from error
        features = torch.empty(len(stored), *stored[0]["levels"].shape, dtype=dtype)
        for shift, (left, top, right, bottom) in enumerate(
            pieces or [(0, 0, *features.shape[1:3])]
        ):
            piece = np.s_[top:bottom, left:right]
            for n, row in enumerate(features):
                own = stored[(n + shift) % len(stored)]
                row[piece].copy_(own["levels"][piece]).mul_(own["steps"].to(dtype))
        return features.permute(0, 3, 1, 2)

    def batch(
        self, images: list[Labelled], views: list[int], dtype: torch.dtype, pieces: Pieces = ()
    ) -> Batch:
        """A mosaic, if `pieces` are given. A cell's features saw all of an object that a seam cuts,
        so each cell takes its own target with it.
        """
        objects = [
            view_objects(self._view(image, number), image.objects)
            for image, number in zip(images, views, strict=True)
        ]
        side = self._spec.grid
        targets = encode(objects, side, self._recipe.radius)
        for field in targets:
            deal(field.unflatten(1, (side, side)).numpy(), pieces)
        return Batch(self.load(images, views, dtype, pieces), targets)

    def _view(self, image: Labelled, number: int) -> View:
        if number < 2:
            return View(flip=number == 1)
        return self._recipe.draw_view(np.random.default_rng([int(image.hash, 16), number]))

    def _path(self, content: str, number: int) -> Path:
        return self.folder / f"{content}-{number}.safetensors"

    def _store(self, sample: Sample, views: int, trunk: Runner) -> Labelled:
        spec, image = self._spec, labelled(sample, self._spec, self._recipe.learn_difficult)
        missing = [n for n in range(views) if not self._path(image.hash, n).exists()]
        decoded = picture(sample, spec) if any(missing) else None
        for number in missing:
            pixels: Array
            if decoded and number:
                pixels = view_pixels(self._view(image, number), decoded, spec.input_size)
            else:  # exactly what `detect` would feed the network
                pixels, _ = network_input(sample.picture, spec.input_size, spec.resize)
            features = trunk(pixels[None])[0][0]
            partial_file = self.folder / uuid.uuid4().hex
            try:
                partial_file.write_bytes(_in_eight_bits(features))
                partial_file.replace(self._path(image.hash, number))
            except OSError as error:
                raise StorageError(
                    f"Cannot write to {self.folder}: {error}. Lower --cache-gb, or "
                    "move LOOKONCE_CACHE."
                ) from error
        return image


def _in_eight_bits(features: Array) -> bytes:
    """[channels, S, S] as a file's bytes, channels last, with a step for each channel."""
    steps = np.abs(features).max((1, 2), keepdims=True).clip(min=1e-12) / 127
    parts = {"levels": np.rint(features / steps).astype(np.int8), "steps": steps}
    return save({name: np.ascontiguousarray(x.transpose(1, 2, 0)) for name, x in parts.items()})


def _modified(folder: Path) -> float:
    return folder.stat().st_mtime if folder.exists() else 0


def _size(folder: Path) -> int:
    try:
        return sum(file.stat().st_size for file in os.scandir(folder))
    except FileNotFoundError:  # another worker on this node is removing it
        return 0
