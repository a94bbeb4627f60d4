"""A frozen trunk's features for a fixed set of views, computed once and kept on local disk."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pipeline.core.boxes import Array
from pipeline.core.errors import StorageError
from pipeline.core.pictures import network_input
from pipeline.core.records import Sample
from pipeline.core.threads import threaded_map
from pipeline.detectors.cpu import Runner
from pipeline.storage.cache import cache_folder
from pipeline.training.augment import View, view_objects, view_pixels
from pipeline.training.examples import Labelled, labelled, picture
from pipeline.training.loop import Batch
from pipeline.training.recipes import Recipe
from pipeline.yolov1.grid import encode
from pipeline.yolov1.spec import ModelSpec

#: Raise it when a view's pixels change for the same seed, so that stored features are not reused.
VIEWS_VERSION = 1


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

    def load(self, images: Iterable[Labelled], views: Iterable[int]) -> Tensor:
        try:
            stored = [np.load(self._path(i, v)) for i, v in zip(images, views, strict=False)]
        except (OSError, ValueError, EOFError) as error:
            raise StorageError(f"{self.folder} is damaged. Delete it and run again.") from error
        return torch.from_numpy(np.stack(stored)).permute(0, 3, 1, 2)

    def batches(
        self, images: list[Labelled], views: int, size: int, steps: int, epoch: int, seed: int
    ) -> Iterator[Batch]:
        """One epoch. Each image moves on to its next view every epoch."""
        order = np.resize(
            np.random.default_rng([seed, epoch]).permutation(len(images)), (steps, size)
        )
        for rows in order:
            chosen, numbers = [images[row] for row in rows], ((rows + epoch) % views).tolist()
            objects = [
                view_objects(self._view(image, number), image.boxes, image.classes)
                for image, number in zip(chosen, numbers, strict=True)
            ]
            yield Batch(
                self.load(chosen, numbers), encode(objects, self._spec.grid, self._recipe.radius)
            )

    def _view(self, image: Labelled, number: int) -> View:
        if number < 2:
            return View(flip=number == 1)
        return self._recipe.draw_view(np.random.default_rng([int(image.hash, 16), number]))

    def _path(self, image: Labelled, number: int) -> Path:
        return self.folder / f"{image.hash}-{number}.npy"

    def _store(self, sample: Sample, views: int, trunk: Runner) -> Labelled:
        spec, image = self._spec, labelled(sample, self._spec, self._recipe.learn_difficult)
        missing = [number for number in range(views) if not self._path(image, number).exists()]
        decoded = picture(sample, spec) if any(missing) else None
        for number in missing:
            pixels: Array
            if decoded and number:
                pixels = view_pixels(self._view(image, number), decoded, spec.input_size)
            else:  # exactly what `detect` would feed the network
                pixels, _ = network_input(sample.picture, spec.input_size, spec.resize)
            features = trunk(pixels[None])[0][0].transpose(1, 2, 0)
            partial_file = self.folder / f"{uuid.uuid4().hex}.npy"
            try:
                np.save(partial_file, np.ascontiguousarray(features, np.float16))
                partial_file.replace(self._path(image, number))
            except OSError as error:
                raise StorageError(
                    f"Cannot write to {self.folder}: {error}. Lower --cache-gb, or "
                    "move LOOKONCE_CACHE."
                ) from error
        return image


def _modified(folder: Path) -> float:
    return folder.stat().st_mtime if folder.exists() else 0


def _size(folder: Path) -> int:
    try:
        return sum(file.stat().st_size for file in os.scandir(folder))
    except FileNotFoundError:  # another worker on this node is removing it
        return 0
