"""A model that only sleeps, on any device, so that many nodes can work at once on one machine."""

import json
import os
import sys
import threading
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.core.pictures import Geometry
from pipeline.core.records import Detections, Prediction


def width_of(data):
    """The width of the one box that is found in an image of these bytes."""
    return 1 + zlib.crc32(data[:1000]) % 60


@dataclass(frozen=True)
class SleepingModel:
    """With `gate`, each worker notes its node there, and waits until `open` is there too."""

    seconds: float = 0  # for each image
    gate: str | None = None
    id = "sleeping-0"
    classes = ("red",)
    input_size = 64
    thresholds_uri = origin = None

    def trained_on(self):
        return frozenset()

    def choose_precision(self, device, precision):
        return "fp32"

    def pin(self, progress=None):
        return []

    def portable(self):
        raise NotImplementedError

    def open(self, device, precision, threads):
        return _Sleeper(self)


class _Sleeper:
    def __init__(self, model):
        self.model, self.engine = model, threading.Lock()

    def predict(self, pictures, floor):
        if self.model.gate:
            self.wait_at(Path(self.model.gate))
        with self.engine:
            time.sleep(self.model.seconds * len(pictures))
        for picture in pictures:
            if picture.encoded.endswith(b"FATAL"):
                os._exit(1)
            boxes = np.float32([[0, 0, width_of(picture.encoded), 10]])
            yield Prediction(Geometry(64, 64), Detections(boxes, np.float32([0.9]), np.int64([0])))

    def wait_at(self, gate):
        import ray

        node, gpus = ray.get_runtime_context().get_node_id(), len(ray.get_gpu_ids())
        (gate / f"{node}-{os.getpid()}-{gpus}").touch()
        while not (gate / "open").exists():
            time.sleep(0.2)


def detect_command(input, output, seconds=0, gate=None, **options):
    """A driver that labels with this model, as a command."""
    settings = json.dumps([input, output, seconds, gate, options], default=str)
    program = "import sys, tests.support.sleeping as s; s.drive(sys.argv[1])"
    return [sys.executable, "-c", program, settings]


def drive(settings):
    import pipeline
    from pipeline.core.errors import LookonceError
    from pipeline.core.progress import Progress

    class Saying(Progress):
        def say(self, message):
            print(message, flush=True)

    input, output, seconds, gate, options = json.loads(settings)
    try:
        model = SleepingModel(seconds, gate)
        pipeline.detect(input, output, model=model, progress=Saying(), **options)
    except LookonceError as error:
        sys.exit(str(error))
