"""`pipeline.load_detector`: the detector that `detect` runs, in the caller's own process."""

import os
import shutil
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageOps

from pipeline import storage
from pipeline.core.boxes import Array
from pipeline.core.errors import ImageError, UsageError, require_share
from pipeline.core.pictures import DecodedPicture, EncodedPicture, Picture
from pipeline.detectors import Device, Model, Precision
from pipeline.detectors.catalogue import ModelLike, Names, open_model
from pipeline.detectors.precisions import check_choices
from pipeline.storage.files import PathLike
from pipeline.storage.parquet import BOX_COLUMNS

if TYPE_CHECKING:
    import pandas as pd

ImageLike = PathLike | bytes | Image.Image | Array

_MOST_THREADS = 8  # for a picture's tiles, or for callers' own threads; each costs memory


def load_detector(
    model: ModelLike | None = None,
    *,
    find: Names | None = None,
    classes: Names | None = None,
    tile: int | None = None,
    min_score: float = 0.2,
    device: Device = "auto",
    precision: Precision = "auto",
) -> "LoadedDetector":
    """Load any model that `detect` takes, with no Ray. The options mean what they do there."""
    check_choices(device, precision)
    require_share("min_score", min_score)
    described = open_model(model, find=find, classes=classes, tile=tile)
    if device == "auto":
        device = "cuda" if precision != "int8" and _has_gpu() else "cpu"
    precision = described.choose_precision(device, precision)
    return LoadedDetector(described, device, precision, min_score)


class LoadedDetector:
    """Threads may call `predict` at once."""

    def __init__(
        self, model: Model, device: Device, precision: Precision, min_score: float
    ) -> None:
        self.id, self.classes = model.id, model.classes
        self.device, self.precision, self.min_score = device, precision, min_score
        model.pin()
        self._detector = model.open(device, precision, min(os.cpu_count() or 1, _MOST_THREADS))

    def __repr__(self) -> str:
        return f"<{self.id} on {self.device} in {self.precision}>"

    def predict(self, image: ImageLike) -> "pd.DataFrame":
        """A row per box, best first: `label`, `score` and corners in the upright image's pixels.

        `image` is a path, a file's bytes, a PIL image, or uint8 RGB [height, width, 3].
        """
        import pandas as pd

        [result] = self._detector.predict([as_picture(image)], self.min_score)
        if isinstance(result, ImageError):
            called = os.fspath(image) if isinstance(image, str | os.PathLike) else "The image"
            raise ImageError(f"{called} cannot be read: {result}.") from result
        found = result.detections
        return pd.DataFrame(
            {
                "label": pd.Series([self.classes[n] for n in found.classes], dtype=str),
                "score": found.scores,
                **dict(zip(BOX_COLUMNS, found.boxes.T, strict=True)),
            }
        )


def as_picture(image: ImageLike) -> Picture:
    if isinstance(image, str | os.PathLike):
        if not (entry := storage.stat(storage.resolve(image))):
            raise UsageError(f"{image} is not a file. For a folder, use pipeline.detect.")
        return EncodedPicture(storage.read(entry.uri))
    if isinstance(image, bytes | bytearray | memoryview):
        return EncodedPicture(bytes(image))
    if isinstance(image, Image.Image):
        return DecodedPicture(ImageOps.exif_transpose(image))
    pixels = np.asarray(image)
    shaped = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (3, 4))
    if pixels.dtype != np.uint8 or not shaped or not pixels.size:
        raise UsageError(
            "predict takes one path, file's bytes, PIL image or uint8 array [height, width, 3], "
            f"and was given {type(image).__name__}: {pixels.dtype} {list(pixels.shape)}."
        )
    return DecodedPicture(Image.fromarray(pixels))


def _has_gpu() -> bool:
    """Look for the driver first: importing torch takes longer than all the rest of loading."""
    if not (os.path.exists("/dev/nvidiactl") or shutil.which("nvidia-smi")):
        return False
    import torch

    return torch.cuda.is_available()
