"""One peer, timed in a process of its own. Prints its steady rate.

python -m benchmarks.contenders NAME MODEL SHARD
"""

import io
import os
import sys
import tarfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import numpy as np
import pandas as pd
from PIL import Image

from pipeline.yolov1.files import open_model_file

CORES = os.cpu_count() or 1


def steady_rate(finished: pd.DataFrame) -> float:
    """From each image's finish time `at` and its `worker`, once every worker has warmed up."""
    warm = finished.groupby("worker")["at"].min().max()
    return (finished["at"] > warm).sum() / (finished["at"].max() - warm)


def finished_now(images: int) -> dict:
    return {"at": np.full(images, time.time()), "worker": np.full(images, os.getpid())}


def jpegs(shard: str) -> list[bytes]:
    with tarfile.open(shard) as tar:
        return [tar.extractfile(member).read() for member in tar if member.name.endswith(".jpg")]


def resized(data: bytes, side: int) -> np.ndarray:
    image = Image.open(io.BytesIO(data)).convert("RGB")
    return np.array(image.resize((side, side), Image.Resampling.BILINEAR))


class EagerDetector:
    """The network as a user would first write it: eager torch, then torchvision's NMS."""

    def __init__(self, model: str, threads: int | None, bf16: bool = False) -> None:
        import torch

        import pipeline

        if threads:
            torch.set_num_threads(threads)
        self.network, self.bf16 = pipeline.load_model(model), bf16
        if bf16:
            from pipeline.detectors.graph import detector

            self.graph = detector(self.network).optimised(torch.device("cpu"), "bf16")

    def __call__(self, batch: dict) -> dict:
        import torch
        from torchvision.ops import batched_nms

        from pipeline.yolov1.grid import decode

        pixels = torch.from_numpy(np.stack(batch["pixels"]))
        with torch.inference_mode():
            if self.bf16:
                decoded = self.graph(pixels)
            else:
                images = pixels.permute(0, 3, 1, 2).contiguous() / 255
                decoded = decode(self.network(images), self.network.spec)
        counts = []
        for boxes, scores in zip(*decoded, strict=True):
            rows, labels = torch.where(scores >= 0.2)
            counts.append(len(batched_nms(boxes[rows], scores[rows, labels], labels, 0.5)))
        return {"boxes": np.array(counts), **finished_now(len(counts))}


class EngineDetector:
    """Our own int8 graph and NMS on one core, for a user who builds the rest with Ray Data."""

    def __init__(self, model: str) -> None:
        from pipeline.detectors.engine import OpenVinoRunner
        from pipeline.detectors.yolov1 import compiled_detector

        file = open_model_file(model)
        self.side, self.run = file.spec.input_size, OpenVinoRunner(compiled_detector(file), 1)

    def __call__(self, batch: dict) -> dict:
        from pipeline.yolov1.nms import survivors

        counts = []
        for data in batch["jpg"]:
            [boxes], [scores] = self.run(resized(data, self.side)[None])
            cells, labels = np.nonzero(scores >= 0.2)
            counts.append(len(survivors(boxes[cells], scores[cells, labels], labels, 0.5)))
        return {"boxes": np.array(counts), **finished_now(len(counts))}


def ray_with_torch(
    model: str, shard: str, size: int, threads: int | None, bf16: bool = False
) -> float:
    import ray.data

    side = open_model_file(model).spec.input_size
    rows = (
        ray.data.read_webdataset(shard, decoder=None)
        .map(lambda row: {"pixels": resized(row["jpg"], side)})
        .map_batches(
            EagerDetector,
            fn_constructor_args=(model, threads, bf16),
            batch_size=size,
            # Ray gives each actor one thread, and one core has to stay free for reading.
            compute=ray.data.ActorPoolStrategy(size=1 if threads else max(1, CORES - 1)),
        )
    )
    return steady_rate(rows.to_pandas())


def ray_with_our_graph(model: str, shard: str) -> float:
    """The photos are read beforehand, so that every core can hold an actor."""
    import ray.data

    files = [{"jpg": data} for data in jpegs(shard)]
    rows = ray.data.from_items(files, override_num_blocks=len(files) // 10).map_batches(
        EngineDetector,
        fn_constructor_args=(model,),
        batch_size=None,
        num_cpus=1,
        compute=ray.data.ActorPoolStrategy(size=CORES),
    )
    return steady_rate(rows.to_pandas())


def daft(model: str, shard: str, size: int) -> float:
    import daft

    @daft.cls
    class Detector:
        def __init__(self) -> None:
            self.detector = EagerDetector(model, CORES)

        @daft.method.batch(return_dtype=daft.DataType.float64(), batch_size=size)
        def finish_time(self, images):
            return self.detector({"pixels": images.to_pylist()})["at"]

    side = open_model_file(model).spec.input_size
    frame = daft.from_pydict({"jpg": jpegs(shard)})
    images = daft.functions.resize(
        daft.functions.decode_image(frame["jpg"], mode="RGB"), side, side
    )
    times = frame.select(Detector().finish_time(images).alias("at")).to_pydict()
    return steady_rate(pd.DataFrame(times).assign(worker=0))


def bare_engine(model: str, shard: str) -> float:
    """The int8 graph alone, on images that are already decoded and resized."""
    from pipeline.core.pictures import EncodedPicture, network_input
    from pipeline.core.threads import threaded_map
    from pipeline.detectors.engine import OpenVinoRunner
    from pipeline.detectors.yolov1 import compiled_detector

    file = open_model_file(model)
    runner = OpenVinoRunner(compiled_detector(file), CORES)
    inputs = [
        network_input(EncodedPicture(data), file.spec.input_size, file.spec.resize)[0][None]
        for data in jpegs(shard)
    ]
    list(threaded_map(runner, inputs[: 2 * CORES], CORES))
    started = time.perf_counter()
    return len(list(threaded_map(runner, inputs, CORES))) / (time.perf_counter() - started)


def at_best_batch_size(rate: Callable[..., float], **options: object) -> Callable[..., float]:
    return lambda model, shard: max(rate(model, shard, size, **options) for size in (1, 8))


CONTENDERS = {
    "bare": bare_engine,
    "ray-our-graph": ray_with_our_graph,
    "ray-bf16": at_best_batch_size(ray_with_torch, threads=CORES, bf16=True),
    "ray-all-cores": at_best_batch_size(ray_with_torch, threads=CORES),
    "ray-defaults": partial(ray_with_torch, size=1, threads=None),
    "daft": at_best_batch_size(daft),
}

if __name__ == "__main__":
    name, model_name, shard_path = sys.argv[1:]
    from pipeline.distributed.cluster import connected

    with connected() if name.startswith("ray") else nullcontext():
        rate = CONTENDERS[name](model_name, shard_path)
    print(f"rate {rate}")
