"""The batched runner: everything that a GPU needs except CUDA itself, so CPUs can test it.

Each thread takes one batch from its bytes to its boxes. They take turns only at the network, so
one batch is decoded and another suppressed while a third runs.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from pipeline.core.errors import ImageError, LookonceError, UsageError
from pipeline.core.pictures import Picture
from pipeline.core.records import Prediction
from pipeline.core.threads import chunks
from pipeline.detectors.device_images import load_batch
from pipeline.detectors.processing import NOT_FINITE, Processing

BATCH_SIZE = 64
#: Pixels [N, height, width, 3] as float32 in 0-255, to outputs that each have N rows.
BatchNetwork = Callable[[Tensor], Sequence[Tensor]]


class BatchedDetector:
    """Every batch is padded to one size, so an image's result does not depend on its batch."""

    device = torch.device("cpu")

    def __init__(
        self,
        processing: Processing,
        network: BatchNetwork,
        threads: int,
        batch_size: int = BATCH_SIZE,
    ) -> None:
        """`network` is already on the device, at its precision."""
        self._processing, self._network = processing, network
        self._input, self._run = self._compile_largest_that_fits(batch_size)
        self.batch_size = len(self._input)
        self._network_lock = threading.Lock()
        self._pool = ThreadPoolExecutor(threads)

    def compile(self, pixels: Tensor) -> Callable[[], Sequence[Tensor]]:
        """A function that runs the network on whatever `pixels` then holds."""
        return lambda: self._network(pixels)

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        """Around one batch's work."""
        yield

    @contextmanager
    def turn_at_network(self) -> Iterator[None]:
        with self._network_lock:
            yield

    def predict(
        self, pictures: Sequence[Picture], floor: float
    ) -> Iterator[Prediction | ImageError]:
        work = partial(self._predict_in_parts_that_fit, floor=floor)
        return chain.from_iterable(self._pool.map(work, chunks(pictures, self.batch_size)))

    @torch.inference_mode()
    def _compile_largest_that_fits(
        self, size: int
    ) -> tuple[Tensor, Callable[[], Sequence[Tensor]]]:
        while size:
            with suppress(torch.OutOfMemoryError):
                pixels = torch.zeros(size, *self._processing.input_shape, 3, device=self.device)
                return pixels, self.compile(pixels)
            size //= 2
        raise UsageError(
            "The GPU has no room for even one image. Use fewer --workers, or --device cpu."
        )

    def _predict_in_parts_that_fit(
        self, pictures: list[Picture], floor: float
    ) -> list[Prediction | ImageError]:
        with suppress(torch.OutOfMemoryError), self.own_stream():
            return self._predict(pictures, floor)
        if not (half := len(pictures) // 2):
            raise MemoryError("the GPU has no room to decode an image")
        parts = pictures[:half], pictures[half:]
        return [result for part in parts for result in self._predict_in_parts_that_fit(part, floor)]

    @torch.inference_mode()
    def _predict(self, pictures: list[Picture], floor: float) -> list[Prediction | ImageError]:
        geometries, errors, order, pixels = load_batch(pictures, self._processing, self.device)
        with self.turn_at_network():
            self._input[: len(order)] = pixels
            outputs = [output[: len(order)].clone() for output in self._run()]
        if not torch.stack([output.isfinite().all() for output in outputs]).all():
            raise LookonceError(NOT_FINITE)

        found = self._processing.finish_batch(outputs, [geometries[n] for n in order], floor)
        results: dict[int, Prediction | ImageError] = dict(errors)
        for n, detections in zip(order, found, strict=True):
            results[n] = Prediction(geometries[n], detections)
        return [results[n] for n in range(len(pictures))]
