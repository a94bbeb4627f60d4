"""Where a worker's batches and validation answers come from: a stream, or cached features."""

import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice, repeat
from typing import Protocol

import numpy as np
import torch

from pipeline.core.digest import fingerprint
from pipeline.core.pictures import network_input
from pipeline.core.progress import Progress
from pipeline.core.records import Sample
from pipeline.core.threads import chunks
from pipeline.detectors.cpu import Runner
from pipeline.detectors.graph import TorchRunner, feature_extractor
from pipeline.detectors.quantise import Ranges
from pipeline.training import peers
from pipeline.training.accuracy import int8_runner
from pipeline.training.augment import quarters
from pipeline.training.dataset import Dataset
from pipeline.training.examples import Labelled, balanced_order, labelled
from pipeline.training.features import FeatureCache
from pipeline.training.loop import Batch, Learner
from pipeline.training.plan import TrainPlan
from pipeline.training.recipes import RECIPES
from pipeline.training.stream import Mapper, epoch_draws
from pipeline.training.validation import Answer, answers_from_grid
from pipeline.yolov1.weights import load_network

_VALIDATION_BATCH = 8
_MOSAIC_SHARE = 0.85  # of the epochs; the last ones see whole pictures, as `detect` will
_CACHED_MOSAICS = 0.75  # of those epochs' batches


class Feed(Protocol):
    def probe(self) -> tuple[float, torch.Tensor]:
        """The seconds that `prepare` should take, and an input of the shape that batches have."""

    def prepare(self, first_epoch: int, progress: Progress) -> None: ...

    def batches(self, epoch: int) -> Iterable[Batch]: ...

    def answers(self, learner: Learner) -> Iterator[Answer]: ...


def mine(dataset: Dataset) -> Dataset:
    return dataset.share(peers.rank(), peers.count())


class Spooled:
    """Samples that are read from storage once, and from a temporary file after that."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._held = [(replace(s, data=b""), self._file.write(s.data)) for s in samples]

    def __iter__(self) -> Iterator[Sample]:
        self._file.seek(0)
        return (replace(sample, data=self._file.read(size)) for sample, size in self._held)


class StreamedFeed:
    def __init__(self, plan: TrainPlan, validation: Spooled, mapper: Mapper) -> None:
        self._plan, self._validation, self._mapper = plan, validation, mapper

    def probe(self) -> tuple[float, torch.Tensor]:
        side = self._plan.start.spec.input_size
        return 0, torch.zeros(side, side, 3, dtype=torch.uint8)

    def prepare(self, first_epoch: int, progress: Progress) -> None:
        schedule, images = self._plan.schedule, mine(self._plan.train)
        draws = chain.from_iterable(
            epoch_draws(
                images,
                schedule.batch_size // peers.count(),
                schedule.steps_per_epoch,
                (schedule.seed, epoch, peers.rank()),
                schedule.mosaic and epoch < _MOSAIC_SHARE * schedule.epochs,
            )
            for epoch in range(first_epoch, schedule.epochs)
        )
        augmenter = RECIPES[schedule.recipe].augmenter(self._plan.start.spec)
        self._stream = map(Batch.of, self._mapper(augmenter, draws))

    def batches(self, epoch: int) -> Iterable[Batch]:
        return islice(self._stream, self._plan.schedule.steps_per_epoch)

    def answers(self, learner: Learner) -> Iterator[Answer]:
        spec = self._plan.start.spec
        for samples in chunks(self._validation, _VALIDATION_BATCH):
            pixels = [network_input(s.picture, spec.input_size, spec.resize)[0] for s in samples]
            grid = learner.predict(torch.from_numpy(np.stack(pixels)))
            yield from answers_from_grid([labelled(s, spec) for s in samples], grid, spec)


class CachedFeed:
    """On CPUs the trunk runs in int8, as it will in `detect`."""

    def __init__(
        self,
        plan: TrainPlan,
        validation: Spooled,
        calibration: Ranges,
        learner: Learner,
        threads: int,
    ) -> None:
        assert plan.caching
        self._plan, self._views, self._threads = plan, plan.caching.views, threads
        self._spooled, self._dtype = validation, learner.feature_type
        # By where the calibration came from, since its last digits vary with the threads.
        source = plan.start.card.calibration or sorted(plan.calibration_images.hashes)
        key = fingerprint(plan.caching.key, learner.device.type, source)
        self._cache = FeatureCache(key, plan.start.spec, RECIPES[plan.schedule.recipe])
        self._cache.make_room(plan.caching.bytes_needed, plan.caching.limit)
        graph = feature_extractor(load_network(plan.start))
        self._trunk: Runner = (
            int8_runner(graph, calibration, threads)
            if learner.device.type == "cpu"
            else TorchRunner(graph, "fp32", learner.device)
        )
        self._train: list[Labelled] = []
        self._validation: list[Labelled] = []

    def probe(self) -> tuple[float, torch.Tensor]:
        side = self._plan.start.spec.input_size
        run = partial(self._trunk, np.zeros((1, side, side, 3), np.uint8))
        features, started = run()[0][0], time.monotonic()
        run()
        seconds = (time.monotonic() - started) / self._threads
        missing = self._cache.missing(mine(self._plan.train).hashes, self._views)
        missing += self._cache.missing(mine(self._plan.validation).hashes, 1)
        return missing * seconds, torch.from_numpy(features).to(self._dtype)

    def prepare(self, first_epoch: int, progress: Progress) -> None:
        def fill(samples: Iterable[Sample], views: int) -> list[Labelled]:
            on_image = partial(progress.advance, views, views * peers.count())
            return self._cache.fill(samples, views, self._trunk, self._threads, on_image)

        train, validation = mine(self._plan.train), mine(self._plan.validation)
        progress.start("Computing features", len(train) * self._views + len(validation))
        self._train, self._validation = fill(train.samples(), self._views), fill(self._spooled, 1)
        del self._trunk
        progress.say(
            f"{self._cache.size() / 1e6:,.0f} MB of features stay in {self._cache.folder}, "
            "for later runs. It is safe to delete once this one ends."
        )

    def batches(self, epoch: int) -> Iterable[Batch]:
        schedule = self._plan.schedule
        shape = schedule.steps_per_epoch, schedule.batch_size // peers.count()
        random = np.random.default_rng([schedule.seed, epoch])
        if schedule.balanced:
            order = balanced_order([image.objects.classes for image in self._train], random)
        else:
            order = random.permutation(len(self._train))
        may_mix = schedule.mosaic and epoch < _MOSAIC_SHARE * schedule.epochs
        for rows in np.resize(order, shape):
            # Each image moves on to its next view every epoch.
            images, views = [self._train[row] for row in rows], (rows + epoch) % self._views
            pieces = []
            if may_mix and random.random() < _CACHED_MOSAICS:
                # The pyramid's coarse cells are two wide, and must stay whole.
                pieces = (2 * quarters(self._plan.start.spec.grid // 2, random)).tolist()
            yield self._cache.batch(images, views.tolist(), self._dtype, pieces)

    def answers(self, learner: Learner) -> Iterator[Answer]:
        for images in chunks(self._validation, _VALIDATION_BATCH):
            grid = learner.predict(self._cache.load(images, repeat(0), self._dtype))
            yield from answers_from_grid(images, grid, self._plan.start.spec)
