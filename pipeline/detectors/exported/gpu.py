"""Running an ONNX file on a GPU, with ONNX Runtime inside the shared batched runner."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.core.errors import UsageError
from pipeline.detectors import Detector
from pipeline.detectors.cuda import CudaDetector, cuda_device
from pipeline.detectors.exported.letterbox import Letterboxed
from pipeline.detectors.exported.metadata import ExportSpec
from pipeline.detectors.exported.quiet_onnxruntime import float16_converter, onnxruntime

_BATCH_SIZE = 32  # at 640 pixels
_PROVIDERS = {"cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}
_NO_CUDA = (
    "ONNX Runtime cannot use this machine's GPU. On every GPU node, run `pip uninstall onnxruntime "
    "&& pip install onnxruntime-gpu`, in a build for torch's version of CUDA. Or use --device cpu."
)


def open_on_gpu(path: Path, processing: Letterboxed, threads: int, *, to_half: bool) -> Detector:
    network = OnnxNetwork(path, cuda_device(), to_half=to_half)
    return CudaDetector(processing, network, threads, batch_size(processing.spec), record=False)


def batch_size(spec: ExportSpec) -> int:
    return spec.largest_batch or max(
        1, _BATCH_SIZE * 640**2 // max(spec.height * spec.width, 640**2)
    )


class OnnxNetwork:
    """A `BatchNetwork`. ONNX Runtime reads and writes torch's own tensors, on their device."""

    def __init__(self, path: Path, device: torch.device, *, to_half: bool) -> None:
        provider = _PROVIDERS[device.type]
        if provider not in onnxruntime.get_available_providers():
            raise UsageError(_NO_CUDA)
        graph = _in_half_precision(path) if to_half else str(path)
        self._session = onnxruntime.InferenceSession(graph, providers=[provider])
        if provider not in self._session.get_providers():  # it falls back to the CPU in silence
            raise UsageError(_NO_CUDA)
        self._session.disable_fallback()
        [self._input], [self._output] = self._session.get_inputs(), self._session.get_outputs()
        self._dtype = torch.float16 if self._input.type == "tensor(float16)" else torch.float32
        self._examples: dict[torch.Size, Tensor] = {}

    def __call__(self, pixels: Tensor) -> Sequence[Tensor]:
        images = (pixels.permute(0, 3, 1, 2) / 255).to(self._dtype).contiguous()
        output = torch.empty_like(self._example_output(images), device=images.device)
        binding = self._session.io_binding()
        binding.bind_input(self._input.name, *_address(images))
        binding.bind_output(self._output.name, *_address(output))
        if images.is_cuda:  # ONNX Runtime has a stream of its own, and waits for it at the end
            torch.cuda.current_stream().synchronize()
        self._session.run_with_iobinding(binding)
        return [output.float()]

    def _example_output(self, images: Tensor) -> Tensor:
        """Its shape and type, from a first run that also shows whether the batch fits."""
        if images.shape not in self._examples:
            try:
                [output] = self._session.run(None, {self._input.name: images.cpu().numpy()})
            except Exception as error:  # its own errors share no base class
                if not any(sign in str(error) for sign in ("to allocate", "out of memory")):
                    raise
                if isinstance(self._input.shape[0], int):
                    raise UsageError(
                        "The GPU has no room for this export's batch. Use fewer --workers, "
                        "or export it with dynamic=True."
                    ) from error
                raise torch.OutOfMemoryError(str(error)) from error
            self._examples[images.shape] = torch.from_numpy(output).to("meta")
        return self._examples[images.shape]


def _address(tensor: Tensor) -> tuple[Any, ...]:
    dtype = np.float16 if tensor.dtype == torch.float16 else np.float32
    device = tensor.device
    return device.type, device.index or 0, dtype, tuple(tensor.shape), tensor.data_ptr()


def _in_half_precision(path: Path) -> bytes:
    """All that feeds a convolution goes to fp16, but not the decoding, which counts pixels."""
    import onnx

    model = onnx.load(path, format="protobuf")
    needed: set[str] = set()
    decoding = []
    for number, node in reversed(list(enumerate(model.graph.node))):
        node.name = f"node{number}"  # the converter goes by names, which are optional
        if node.op_type == "Conv" or needed.intersection(node.output):
            needed.update(node.input)
        else:
            decoding.append(node.name)
    halved = float16_converter()(model, keep_io_types=True, node_block_list=decoding)
    return halved.SerializeToString()
