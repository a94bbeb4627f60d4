"""The batched engine: everything that a GPU needs except CUDA itself, so CPUs can test it."""

import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.io import ImageReadMode, decode_jpeg

from pipeline.core.boxes import Array
from pipeline.core.errors import ImageError, LookonceError
from pipeline.core.records import Frame, Prediction
from pipeline.formats.images import network_input, open_image
from pipeline.model.engines.cpu import NOT_FINITE
from pipeline.model.engines.graph import Graph
from pipeline.model.nms import suppress, to_detections
from pipeline.model.spec import ModelSpec

BATCH_SIZE = 64
_MAX_DEVICE_PIXELS = 26_000_000  # a batch is decoded at full size, and must fit
_PIXELS_PER_RESIZE = 50_000_000
#: By EXIF orientation: whether to swap a [3, H, W] image's axes, then which to reverse.
_UPRIGHT = {
    1: (False, []),
    2: (False, [2]),
    3: (False, [1, 2]),
    4: (False, [1]),
    5: (True, []),
    6: (True, [2]),
    7: (True, [1, 2]),
    8: (True, [1]),
}

warnings.filterwarnings("ignore", message="The (image decoding and encoding|given buffer is not)")


class Prepared(NamedTuple):
    data: bytes
    frame: Frame
    pixels: Array | None  # None leaves the decoding to the device


class BatchedEngine:
    """Every batch is padded to one size, so an image's result does not depend on its batch."""

    def __init__(
        self,
        spec: ModelSpec,
        graph: Graph,
        precision: str,
        threads: int,
        device: str = "cpu",
        batch_size: int = BATCH_SIZE,
    ) -> None:
        self.batch_size = batch_size
        self._spec, self._device = spec, torch.device(device)
        self._graph = graph.optimised(self._device, precision)
        self._pool = ThreadPoolExecutor(threads)
        self._device_lock = threading.Lock()
        self._ready: tuple[Tensor, Callable[[], Sequence[Tensor]]] | None = None

    def compile(self, pixels: Tensor) -> Callable[[], Sequence[Tensor]]:
        """A function that runs the network on whatever `pixels` then holds."""
        return lambda: self._graph(pixels)

    def upload(self, pixels: Array) -> Tensor:
        return torch.from_numpy(pixels)

    def predict(self, images: Sequence[bytes], floor: float) -> Iterator[Prediction | ImageError]:
        # The pool prepares the whole unit ahead, while the device works on earlier batches.
        batch: list[Prepared | ImageError] = []
        for prepared in self._pool.map(self._prepare, images):
            batch.append(prepared)
            if len(batch) >= self.batch_size:
                yield from self._predict_batch(batch, floor)
                batch = []
        yield from self._predict_batch(batch, floor)

    def _prepare(self, data: bytes, on_cpu: bool = False) -> Prepared | ImageError:
        try:
            image, frame = open_image(data)
            # The device accepts a cut file without a word, so the CPU judges those.
            plain_jpeg = (
                image.format in ("JPEG", "MPO")
                and image.mode == "RGB"
                and data.endswith(b"\xff\xd9")
            )
            if plain_jpeg and frame.width * frame.height <= _MAX_DEVICE_PIXELS and not on_cpu:
                return Prepared(data, frame, None)
            pixels, frame = network_input(data, self._spec.input_size, self._spec.resize)
            return Prepared(data, frame, pixels)
        except ImageError as error:
            return error

    def _predict_batch(
        self, batch: list[Prepared | ImageError], floor: float
    ) -> list[Prediction | ImageError]:
        good = [item for item in batch if isinstance(item, Prepared)]
        results: list[Prediction | ImageError] = []
        while len(results) < len(good):
            with self._device_lock:
                try:
                    results += self._run(good[len(results) :][: self.batch_size], floor)
                except torch.OutOfMemoryError:
                    if self.batch_size == 1:
                        raise MemoryError("the GPU has no room for even one image") from None
                    self.batch_size //= 2
                    self._ready = None
        remaining = iter(results)
        return [next(remaining) if isinstance(item, Prepared) else item for item in batch]

    @torch.inference_mode()
    def _run(self, batch: list[Prepared], floor: float) -> list[Prediction | ImageError]:
        if self._ready is None:
            side = self._spec.input_size
            pixels = torch.zeros(self.batch_size, side, side, 3, device=self._device)
            self._ready = pixels, self.compile(pixels)
        pixels, run_network = self._ready
        errors = self._fill(pixels, batch)
        boxes, scores = (output[: len(batch)] for output in run_network())
        if not (boxes.isfinite().all() and scores.isfinite().all()):
            raise LookonceError(NOT_FINITE)
        image, kept, label = suppress(boxes, scores, floor, self._spec.nms_iou, torch)
        ends = np.bincount(image.cpu().numpy(), minlength=len(batch)).cumsum()[:-1]
        columns = boxes[image, kept], scores[image, kept, label], label
        per_image = zip(*(np.split(column.cpu().numpy(), ends) for column in columns), strict=True)
        return [
            errors.get(slot) or Prediction(item.frame, to_detections(*found, item.frame))  # type: ignore[call-arg]
            for slot, (item, found) in enumerate(zip(batch, per_image, strict=True))
        ]

    def _fill(self, pixels: Tensor, batch: list[Prepared]) -> dict[int, ImageError]:
        """Put each image in its slot of `pixels`. Returns the slots whose images are unreadable."""
        items: dict[int, Prepared | ImageError] = dict(enumerate(batch))
        encoded = {slot: item for slot, item in enumerate(batch) if item.pixels is None}
        if not self._decoded_on_device(pixels, encoded):
            # One bad file fails the call. The CPU decodes a little differently, so the others
            # stay on the device, or their boxes would depend on their neighbour.
            for slot, item in encoded.items():
                if not self._decoded_on_device(pixels, {slot: item}):
                    items[slot] = self._prepare(item.data, on_cpu=True)
        decoded = {
            s: i.pixels
            for s, i in items.items()
            if isinstance(i, Prepared) and i.pixels is not None
        }
        if decoded:
            pixels[list(decoded)] = self.upload(np.stack(list(decoded.values()))).float()
        return {slot: item for slot, item in items.items() if isinstance(item, ImageError)}

    def _decoded_on_device(self, pixels: Tensor, items: dict[int, Prepared]) -> bool:
        if not items:
            return True
        files = [torch.frombuffer(item.data, dtype=torch.uint8) for item in items.values()]
        try:
            images = decode_jpeg(files, ImageReadMode.RGB, device=self._device)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return False
        by_size = defaultdict(list)
        for (slot, item), image in zip(items.items(), images, strict=True):
            swap, reverse = _UPRIGHT[item.frame.orientation]
            upright = image.transpose(1, 2) if swap else image
            by_size[item.frame[:2]].append((slot, upright.flip(reverse) if reverse else upright))
        darknet = self._spec.resize == "darknet"
        for (width, height), group in by_size.items():
            step = max(1, _PIXELS_PER_RESIZE // (width * height))
            for start in range(0, len(group), step):
                slots, same_size = zip(*group[start : start + step], strict=True)
                pixels[list(slots)] = functional.interpolate(
                    torch.stack(same_size).float(),
                    pixels.shape[1:3],
                    mode="bilinear",
                    align_corners=darknet,
                    antialias=not darknet,
                ).permute(0, 2, 3, 1)
        return True
