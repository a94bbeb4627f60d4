"""One peer, timed in a process of its own. Prints its best steady rate over a few batch sizes.

python -m benchmarks.contenders NAME MODEL SHARD
"""

import io
import os
import sys
import tarfile
import time
from contextlib import nullcontext
from functools import partial

import numpy as np
from PIL import Image

from pipeline.yolov1.files import open_model_file

BATCH_SIZES = (1, 4, 16)
CORES = os.cpu_count() or 1


def steady_rate(finish_times: list[float]) -> float:
    """From each image's finish time. The first batch pays for start-up, and is left out."""
    first = min(finish_times)
    return sum(at > first for at in finish_times) / (max(finish_times) - first)


def jpegs(shard: str) -> list[bytes]:
    with tarfile.open(shard) as tar:
        return [tar.extractfile(member).read() for member in tar if member.name.endswith(".jpg")]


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
        return {"boxes": np.array(counts), "at": np.full(len(counts), time.time())}


def ray_data(model: str, shard: str, size: int, threads: int | None, bf16: bool = False) -> float:
    import ray.data

    side = open_model_file(model).spec.input_size
    rows = (
        ray.data.read_webdataset(shard)
        .map(
            lambda row: {
                "pixels": np.array(Image.fromarray(row["jpg"]).convert("RGB").resize((side, side)))
            }
        )
        .map_batches(
            EagerDetector,
            fn_constructor_args=(model, threads, bf16),
            batch_size=size,
            # Ray gives each actor one thread, and one core has to stay free for reading.
            compute=ray.data.ActorPoolStrategy(size=1 if threads else max(1, CORES - 1)),
        )
    )
    return steady_rate([row["at"] for row in rows.take_all()])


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
    return steady_rate(frame.select(Detector().finish_time(images).alias("at")).to_pydict()["at"])


def ultralytics(_model: str, shard: str, size: int, threads: int | None) -> float:
    import torch
    from ultralytics import YOLO

    torch.manual_seed(0)
    network, files, finished = YOLO("yolo11n.yaml"), jpegs(shard), []
    for start in range(0, len(files), size):
        images = [Image.open(io.BytesIO(data)) for data in files[start : start + size]]
        finished += [time.time() for _ in network.predict(images, verbose=False)[:1]] * len(images)
        if threads:  # its first call sets a count of its own
            torch.set_num_threads(threads)
    return steady_rate(finished)


def bare_engine(model: str, shard: str, _size: int) -> float:
    """The int8 graph alone, on images that are already decoded and resized."""
    from pipeline.core.pictures import EncodedPicture, network_input
    from pipeline.core.threads import threaded_map
    from pipeline.detectors.int8 import Int8Runner, compiled_detector

    file = open_model_file(model)
    runner = Int8Runner(compiled_detector(file), CORES)
    inputs = [
        network_input(EncodedPicture(data), file.spec.input_size, file.spec.resize)[0][None]
        for data in jpegs(shard)
    ]
    list(threaded_map(runner, inputs[: 2 * CORES], CORES))
    started = time.perf_counter()
    return len(list(threaded_map(runner, inputs, CORES))) / (time.perf_counter() - started)


CONTENDERS = {
    "ray-defaults": partial(ray_data, threads=None),
    "ray-all-cores": partial(ray_data, threads=CORES),
    "ray-bf16": partial(ray_data, threads=CORES, bf16=True),
    "daft": daft,
    "yolo11n-defaults": partial(ultralytics, threads=None),
    "yolo11n-all-cores": partial(ultralytics, threads=CORES),
    "bare": bare_engine,
}

if __name__ == "__main__":
    name, model_name, shard_path = sys.argv[1:]
    sizes = BATCH_SIZES[:1] if name == "bare" else BATCH_SIZES
    from pipeline.distributed.cluster import connected

    with connected() if name.startswith("ray") else nullcontext():
        best = max(CONTENDERS[name](model_name, shard_path, size) for size in sizes)
    print(f"rate {best}")
