"""Reading a Darknet `.weights` file into a network."""

import struct
from collections.abc import Iterator
from typing import IO

import numpy as np
import torch
from torch import Tensor, nn

from pipeline import storage
from pipeline.core.errors import UsageError
from pipeline.storage import Entry
from pipeline.yolov1.darknet_layers import LocallyConnected
from pipeline.yolov1.networks import Network
from pipeline.yolov1.spec import ModelSpec
from pipeline.yolov1.weights import empty_network

_DARKNET_EPSILON = 1e-6
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)


@torch.no_grad()
def read_darknet_weights(entry: Entry, spec: ModelSpec) -> Network:
    network = empty_network(spec)
    floats = sum(tensor.numel() for tensor, _ in _in_file_order(network))
    with storage.open_seekable(entry) as file:
        header_bytes, transposed = _read_header(file)
        if entry.size != header_bytes + 4 * floats:
            raise UsageError(
                f"{entry.uri} has {entry.size:,} bytes, and the cfg needs "
                f"{header_bytes + 4 * floats:,}. Use the cfg that these weights were trained with, "
                "or download them again."
            )
        file.seek(header_bytes)
        network.to_empty(device="cpu")
        for tensor, is_matrix in _in_file_order(network):
            values = torch.from_numpy(np.frombuffer(file.read(4 * tensor.numel()), "<f4").copy())
            flip = transposed and is_matrix
            tensor.copy_(values.view(tensor.shape[::-1]).T if flip else values.view(tensor.shape))

    for norm in network.modules():
        if isinstance(norm, _NORMS):
            _adopt_darknet_divisor(norm)
    [output] = network.output_layers()
    for tensor in output.parameters():
        tensor.copy_(tensor[darknet_order(spec)])
    return network.eval()


def darknet_order(spec: ModelSpec) -> Tensor:
    """Where Darknet keeps each grid value: all classes, then all confidences, then all boxes."""
    cells = spec.grid**2
    classes, confidences, boxes = torch.arange(cells * spec.depth).split(
        [cells * len(spec.classes), cells * spec.boxes, cells * spec.boxes * 4]
    )
    per_box = torch.cat([boxes.view(cells, -1, 4), confidences.view(cells, -1, 1)], 2)
    return torch.cat([per_box.flatten(1), classes.view(cells, -1)], 1).flatten()


def _read_header(file: IO[bytes]) -> tuple[int, bool]:
    """The header's length, and whether connected layers are stored [inputs, outputs]."""
    major, minor = struct.unpack("<2i", file.read(8).ljust(8, b"\0"))
    # Files of 2015 start with floats, which read as huge version numbers.
    wide_counter = 10 * major + minor >= 2 and major < 1000 and minor < 1000
    return 20 if wide_counter else 16, major > 1000 or minor > 1000


def _in_file_order(network: Network) -> Iterator[tuple[Tensor, bool]]:
    """Each stored tensor, and whether it is a connected layer's matrix."""
    for block in (*network.trunk, *network.head[:-1]):
        weighted = (nn.Conv2d, nn.Linear, LocallyConnected)
        layer = next((m for m in block.children() if isinstance(m, weighted)), None)
        if layer is None:
            continue
        norm = next((m for m in block.children() if isinstance(m, _NORMS)), None)
        statistics = [norm.weight, norm.running_mean, norm.running_var] if norm else []
        is_matrix = isinstance(layer, nn.Linear)
        rest = [layer.weight, *statistics] if is_matrix else [*statistics, layer.weight]
        for tensor in ((norm or layer).bias, *rest):
            assert tensor is not None
            yield tensor, is_matrix and tensor is layer.weight


def _adopt_darknet_divisor(norm: nn.BatchNorm1d | nn.BatchNorm2d) -> None:
    """Darknet divides by sqrt(var) + eps, torch by sqrt(var + eps). The scale makes up for it."""
    assert norm.running_var is not None and norm.num_batches_tracked is not None
    variance = norm.running_var.double()
    norm.weight.mul_(((variance + norm.eps).sqrt() / (variance.sqrt() + _DARKNET_EPSILON)).float())
    norm.num_batches_tracked.zero_()
