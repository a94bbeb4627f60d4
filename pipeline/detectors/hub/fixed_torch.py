"""Running a transformers detector between its own processor's first and last steps.

The shared batched runner pads everything to one shape. These processors give each picture a shape
of its own, and padding changes the boxes. So here a batch holds only pictures of one shape.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pipeline.core.boxes import extent
from pipeline.core.errors import ImageError, LookonceError, UsageError
from pipeline.core.pictures import Geometry, Picture
from pipeline.core.records import Prediction
from pipeline.core.threads import chunks
from pipeline.detectors import Precision
from pipeline.detectors.graph import DTYPES
from pipeline.detectors.hub.fixed import FixedClassModel
from pipeline.detectors.hub.folding import fold_batch_norms
from pipeline.detectors.hub.loading import load, load_network
from pipeline.detectors.processing import NOT_FINITE
from pipeline.yolov1.nms import to_detections

#: On a GPU, each thread takes this many pictures, and batches those of one shape.
GROUP_SIZE = 32
_AUTO_CLASS = "AutoModelForObjectDetection"


class _Prepared(NamedTuple):
    inputs: dict[str, Tensor]  # each with a batch axis of 1
    geometry: Geometry


class TransformersDetector:
    def __init__(
        self,
        model: FixedClassModel,
        device: torch.device | str,
        precision: Precision,
        threads: int,
        group_size: int,
    ) -> None:
        self._device, self._dtype = torch.device(device), DTYPES[precision]
        self._group_size, self._classes = group_size, model.class_of_output
        self._processor = load(model.snapshot, "AutoImageProcessor")
        network = load_network(model.snapshot, _AUTO_CLASS)
        example = self._processor([Image.radial_gradient("L").convert("RGB")], return_tensors="pt")
        if not fold_batch_norms(network, lambda: network(**example).pred_boxes.sort(1).values):
            network = load_network(model.snapshot, _AUTO_CLASS)
        self._network = network.to(self._device, memory_format=torch.channels_last)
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
            if max(image.size) < 50 * min(image.size):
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
            inputs = {name: values.to(self._device) for name, values in inputs.items()}
            with torch.autocast(self._device.type, self._dtype, self._dtype != torch.float32):
                outputs = self._network(**inputs)
            for name in outputs.keys() & {"logits", "pred_boxes"}:
                outputs[name] = outputs[name].float()
                if outputs[name].isnan().any():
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
