"""The part of the batched engine that only a GPU can run."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from pipeline.core.boxes import Array
from pipeline.core.errors import UsageError
from pipeline.model.engines.batched import BATCH_SIZE, BatchedEngine
from pipeline.model.engines.fusion import fuse_activations
from pipeline.model.engines.graph import Graph
from pipeline.model.spec import ModelSpec

_WARM_UP_RUNS = 3


class CudaEngine(BatchedEngine):
    def __init__(
        self,
        spec: ModelSpec,
        graph: Graph,
        precision: str,
        threads: int,
        batch_size: int = BATCH_SIZE,
    ) -> None:
        if not torch.cuda.is_available():
            raise UsageError(
                "Ray gave a worker a GPU that torch cannot use. "
                "Install a CUDA build of torch and its driver there, or use --device cpu."
            )
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False  # or fp32 would be no reference
        super().__init__(spec, graph, precision, threads, "cuda", batch_size)
        if isinstance(self._graph.trunk, fx.GraphModule):
            fuse_activations(self._graph.trunk)

    def compile(self, pixels: Tensor) -> Callable[[], Sequence[Tensor]]:
        """Record the network and the decoding as one CUDA graph, which then costs one launch."""
        torch.cuda.empty_cache()
        # cuDNN picks its kernels in the first runs, which cannot be done while recording.
        warm_up = torch.cuda.Stream()
        warm_up.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(warm_up):
            for _ in range(_WARM_UP_RUNS):
                self._graph(pixels)
        torch.cuda.current_stream().wait_stream(warm_up)

        recording = torch.cuda.CUDAGraph()
        with torch.cuda.graph(recording):
            outputs = self._graph(pixels)

        def replay() -> Sequence[Tensor]:
            recording.replay()
            return outputs

        return replay

    def upload(self, pixels: Array) -> Tensor:
        return torch.from_numpy(pixels).pin_memory().to(self._device, non_blocking=True)
