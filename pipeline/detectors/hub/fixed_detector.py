"""Running a transformers detector between its own processor's first and last steps.

The shared batched runner pads everything to one shape. These processors give each picture a shape
of its own, and padding changes the boxes. So here a batch holds only pictures of one shape.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.core.boxes import extent
from pipeline.core.errors import ImageError, LookonceError, UsageError
from pipeline.core.pictures import Geometry, Picture
from pipeline.core.records import Prediction
from pipeline.core.threads import chunks
from pipeline.detectors import Device, Precision
from pipeline.detectors.graph import DTYPES
from pipeline.detectors.hub.fixed import FixedClassModel
from pipeline.detectors.hub.fixed_graph import CompiledNetwork, UntraceableError
from pipeline.detectors.hub.loading import load, load_network
from pipeline.detectors.hub.snapshot import Snapshot
from pipeline.detectors.processing import NOT_FINITE
from pipeline.yolov1.nms import to_detections

#: On a GPU, each thread takes this many pictures, and batches those of one shape.
_GPU_GROUP_SIZE = 32


class _Prepared(NamedTuple):
    inputs: dict[str, Tensor]  # each with a batch axis of 1
    geometry: Geometry


class TorchNetwork:
    """Half precision is by autocast, which keeps norms and softmax in fp32."""

    def __init__(self, snapshot: Snapshot, device: torch.device, precision: Precision) -> None:
        network = load_network(snapshot, "AutoModelForObjectDetection")
        self._network = network.to(device, memory_format=torch.channels_last)
        self._device, self._dtype = device, DTYPES[precision]

    def __call__(self, **inputs: Tensor) -> Any:
        with torch.autocast(self._device.type, self._dtype, self._dtype != torch.float32):
            outputs = self._network(**{name: t.to(self._device) for name, t in inputs.items()})
        outputs.logits, outputs.pred_boxes = outputs.logits.float(), outputs.pred_boxes.float()
        return outputs


def open_detector(
    model: FixedClassModel, device: Device, precision: Precision, threads: int
) -> "TransformersDetector":
    snapshot = model.snapshot
    processor = load(snapshot, "AutoImageProcessor")
    detector = partial(TransformersDetector, processor, model.class_of_output, threads)
    if device == "cuda":
        from pipeline.detectors.cuda import cuda_device

        torch.backends.cudnn.allow_tf32 = False  # or fp32 would be no reference
        return detector(TorchNetwork(snapshot, cuda_device(), precision), _GPU_GROUP_SIZE)
    with suppress(UntraceableError):
        return detector(CompiledNetwork(snapshot, processor, precision, threads))
    return detector(TorchNetwork(snapshot, torch.device("cpu"), precision))


class TransformersDetector:
    def __init__(
        self,
        processor: Any,
        class_of_output: dict[int, int],
        threads: int,
        network: Callable[..., Any],
        group_size: int = 1,
    ) -> None:
        self._processor, self._classes = processor, class_of_output
        self._network, self._group_size = network, group_size
        # Threads take turns at a GPU, so that its memory holds one batch.
        self._turn: AbstractContextManager[Any] = (
            nullcontext() if group_size == 1 else threading.Lock()
        )
        self._pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))

    def predict(
        self, pictures: Sequence[Picture], floor: float
    ) -> Iterator[Prediction | ImageError]:
        work = partial(self._predict_group, floor=floor)
        return chain.from_iterable(self._pool.map(work, chunks(pictures, self._group_size)))

    @torch.inference_mode()
    def _predict_group(
        self, pictures: list[Picture], floor: float
    ) -> list[Prediction | ImageError]:
        results: dict[int, Prediction | ImageError] = {}
        by_shape: dict[torch.Size, dict[int, _Prepared]] = defaultdict(dict)
        for n, picture in enumerate(pictures):
            try:
                prepared = self._prepare(picture)
                by_shape[prepared.inputs["pixel_values"].shape][n] = prepared
            except ImageError as error:
                results[n] = error
        for batch in by_shape.values():
            results |= zip(batch, self._in_parts_that_fit([*batch.values()], floor), strict=True)
        return [results[n] for n in range(len(pictures))]

    def _prepare(self, picture: Picture) -> _Prepared:
        image, geometry = picture.decode()
        try:
            return _Prepared(dict(self._processor([image], return_tensors="pt")), geometry)
        except (ValueError, RuntimeError) as error:
            if max(image.size) < 4 * min(image.size) or "memory" in str(error):
                raise
            raise ImageError("the image is too long and thin for this model") from error

    def _in_parts_that_fit(self, batch: list[_Prepared], floor: float) -> list[Prediction]:
        with suppress(torch.OutOfMemoryError):
            return self._predict_batch(batch, floor)
        if not (half := len(batch) // 2):
            raise UsageError("The GPU has no room for even one image. Use fewer --workers.")
        parts = batch[:half], batch[half:]
        return [result for part in parts for result in self._in_parts_that_fit(part, floor)]

    def _predict_batch(self, batch: list[_Prepared], floor: float) -> list[Prediction]:
        inputs = {name: torch.cat([own.inputs[name] for own in batch]) for name in batch[0].inputs}
        sizes = [(own.geometry.height, own.geometry.width) for own in batch]
        with self._turn:
            outputs = self._network(**inputs)
            if outputs.logits.isnan().any() or not outputs.pred_boxes.isfinite().all():
                raise LookonceError(NOT_FINITE)
            found = self._processor.post_process_object_detection(
                outputs, threshold=floor, target_sizes=sizes
            )
            del outputs
        return [self._prediction(f, own.geometry) for f, own in zip(found, batch, strict=True)]

    def _prediction(self, found: dict[str, Tensor], geometry: Geometry) -> Prediction:
        classes = np.array([self._classes.get(n, -1) for n in found["labels"].tolist()], np.int64)
        boxes = found["boxes"].cpu().numpy().reshape(-1, 4) / extent(*geometry[:2])
        scores, named = found["scores"].float().cpu().numpy(), classes >= 0
        detections = to_detections(boxes[named], scores[named], classes[named], geometry)
        return Prediction(geometry, detections)
