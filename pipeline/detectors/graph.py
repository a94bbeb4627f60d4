"""A network wrapped for inference: raw pixels in, and decoded boxes or trunk features out."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.optimization import fuse
from torch.fx.proxy import TraceError

from pipeline.core.boxes import Array
from pipeline.detectors import Detector, Device, Precision
from pipeline.detectors.cpu import CpuDetector
from pipeline.detectors.fusion import fuse_activations
from pipeline.detectors.processing import Stretched, processing_of
from pipeline.yolov1.grid import decode
from pipeline.yolov1.networks import Network
from pipeline.yolov1.spec import ModelSpec

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def as_network_input(pixels: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """[N, side, side, 3] in 0-255 to [N, 3, side, side] in 0-1, still channels last in memory."""
    return (pixels.permute(0, 3, 1, 2).float() / 255).to(dtype)


class PixelGraph(nn.Module):
    """Gives boxes [N, M, 4] and scores [N, M, C] in fp32, or with no head, the trunk's features."""

    def __init__(self, processing: Stretched, trunk: nn.Module, head: nn.Module | None) -> None:
        super().__init__()
        self.processing, self.trunk, self.head = processing, trunk, head
        self.dtype = torch.float32

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        features = self.trunk(as_network_input(pixels, self.dtype))
        return (features,) if self.head is None else self.head(features)

    def optimised(self, device: torch.device, precision: str) -> Self:
        """With batch norm folded, in channels-last order. The network is no longer trainable."""
        graph = copy.copy(self)
        graph._modules = {}  # or the copy would replace the original's parts too
        graph.trunk, graph.head = _folded(self.trunk), self.head and _folded(self.head)
        graph.dtype = DTYPES[precision]
        graph.to(device, graph.dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return graph.eval()

    def for_batches(self, device: torch.device, precision: str) -> Self:
        """`optimised`, and on a GPU with each convolution's ReLU and shortcut fused into it."""
        graph = self.optimised(device, precision)
        if device.type == "cuda" and isinstance(graph.trunk, fx.GraphModule):
            fuse_activations(graph.trunk)
        return graph


class Graph(PixelGraph):
    """A YOLOv1, whose head gives a grid that has yet to be decoded."""

    def __init__(self, spec: ModelSpec, trunk: nn.Module, head: nn.Module | None) -> None:
        super().__init__(processing_of(spec), trunk, head)
        self.spec = spec

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        features = self.trunk(as_network_input(pixels, self.dtype))
        return (features,) if self.head is None else decode(self.head(features), self.spec)


def detector(network: Network) -> Graph:
    return Graph(network.spec, network.trunk, network.head).eval()


def feature_extractor(network: Network) -> Graph:
    return Graph(network.spec, network.trunk, None).eval()


def _folded(module: nn.Module) -> nn.Module:
    with suppress(TraceError, TypeError, RuntimeError):  # some timm trunks cannot be traced
        if any(isinstance(part, nn.BatchNorm2d) for part in module.modules()):
            return fuse(module)
    return module


class TorchRunner:
    """Runs a graph through torch, on the calling thread alone. In fp32 it is the reference."""

    def __init__(
        self, graph: PixelGraph, precision: str, device: str | torch.device = "cpu"
    ) -> None:
        self._device = torch.device(device)
        self._graph = graph.optimised(self._device, precision)

    @torch.inference_mode()
    def __call__(self, pixels: Array) -> Sequence[Array]:
        torch.set_num_threads(1)
        outputs = self._graph(torch.from_numpy(pixels).to(self._device))
        return [output.float().cpu().numpy() for output in outputs]


def torch_detector(
    graph: PixelGraph, device: Device, precision: Precision, threads: int
) -> Detector:
    if device == "cpu":
        return CpuDetector(graph.processing, TorchRunner(graph, precision), threads)

    from pipeline.detectors.cuda import CudaDetector, cuda_device

    return CudaDetector(graph.processing, graph.for_batches(cuda_device(), precision), threads)
