"""From a batch of image files to the network's input, with the device decoding what it can."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.io import ImageReadMode, decode_jpeg

from pipeline.core.boxes import Array
from pipeline.core.errors import ImageError
from pipeline.core.pictures import Geometry, Picture, open_image
from pipeline.core.threads import chunks
from pipeline.detectors.processing import Processing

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


class Loaded(NamedTuple):
    """Files are known by their position in the batch."""

    geometries: dict[int, Geometry]
    errors: dict[int, ImageError]
    order: list[int]  # the file that each row of `pixels` shows
    pixels: Tensor  # [N, height, width, 3] in 0-255


def load_batch(pictures: Sequence[Picture], processing: Processing, device: torch.device) -> Loaded:
    files = [(processing.prepares_on_device and picture.encoded) or b"" for picture in pictures]
    geometries = {
        n: geometry for n, data in enumerate(files) if (geometry := _geometry_if_plain_jpeg(data))
    }
    on_device = _decode_jpegs({n: files[n] for n in geometries}, device)
    on_cpu: dict[int, Array] = {}
    errors: dict[int, ImageError] = {}
    for n in sorted(set(range(len(files))) - on_device.keys()):
        try:
            on_cpu[n], geometries[n] = processing.prepare(pictures[n])
        except ImageError as error:
            errors[n] = error

    order = list(on_cpu)
    pixels = torch.empty(len(files) - len(errors), *processing.input_shape, 3, device=device)
    if on_cpu:
        pixels[: len(order)] = torch.from_numpy(np.stack(list(on_cpu.values()))).to(device)
    for group in _by_size({n: geometries[n] for n in on_device}):
        images = torch.stack([_upright(on_device[n], geometries[n]) for n in group])
        pixels[len(order) : len(order) + len(group)] = processing.prepare_batch(images)
        order += group
    return Loaded(geometries, errors, order, pixels)


def _geometry_if_plain_jpeg(data: bytes) -> Geometry | None:
    # The device accepts a cut file without a word, so the CPU judges those.
    if not (data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9")):
        return None
    try:
        image, geometry = open_image(data)
    except ImageError:
        return None
    fits = geometry.width * geometry.height <= _MAX_DEVICE_PIXELS
    return geometry if fits and _is_stored_as_ycbcr(image) else None


def _is_stored_as_ycbcr(jpeg: Any) -> bool:
    """The device takes any three channels for YCbCr, but either of two marks can make them RGB."""
    channel_names = bytes(channel[0] for channel in jpeg.layer)
    return jpeg.mode == "RGB" and jpeg.info.get("adobe_transform") != 0 and channel_names != b"RGB"


def _decode_jpegs(files: dict[int, bytes], device: torch.device) -> dict[int, Tensor]:
    """Those that the device can decode, as [3, H, W].

    The decoder does not wait for our stream, so call this before queueing other work: it could be
    given memory which that work has yet to read.
    """
    if not files:
        return {}
    encoded = [torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in files.values()]
    try:
        return dict(zip(files, decode_jpeg(encoded, ImageReadMode.RGB, device), strict=True))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        if len(files) == 1:
            return {}
    # One bad file fails the call. The CPU decodes a little differently, so the others stay on the
    # device, or their boxes would depend on their neighbour.
    alone = (_decode_jpegs({n: data}, device) for n, data in files.items())
    return {n: image for decoded in alone for n, image in decoded.items()}


def _by_size(geometries: dict[int, Geometry]) -> Iterator[list[int]]:
    groups = defaultdict(list)
    for n, geometry in geometries.items():
        groups[geometry.width, geometry.height].append(n)
    for (width, height), group in groups.items():
        yield from chunks(group, max(1, _PIXELS_PER_RESIZE // (width * height)))


def _upright(image: Tensor, geometry: Geometry) -> Tensor:
    swap, reverse = _UPRIGHT[geometry.orientation]
    image = image.transpose(1, 2) if swap else image
    return image.flip(reverse) if reverse else image
