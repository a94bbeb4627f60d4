"""The part of the batched engine that only a GPU can run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue

import torch
from torch import Tensor, fx

from pipeline.core.errors import UsageError
from pipeline.detectors.batched import BATCH_SIZE, BatchedDetector
from pipeline.detectors.fusion import fuse_activations
from pipeline.detectors.graph import Graph
from pipeline.yolov1.spec import ModelSpec

_WARM_UP_RUNS = 3


class CudaDetector(BatchedDetector):
    device = torch.device("cuda")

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
        super().__init__(spec, graph, precision, threads, batch_size)
        self._network_is_free = torch.cuda.Event()
        self._network_is_free.record()
        self._idle_streams: SimpleQueue[torch.cuda.Stream] = SimpleQueue()
        for _ in range(threads):
            self._idle_streams.put(torch.cuda.Stream())

    def optimise(self, graph: Graph, precision: str) -> Graph:
        graph = super().optimise(graph, precision)
        if isinstance(graph.trunk, fx.GraphModule):
            fuse_activations(graph.trunk)
        return graph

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

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        stream = self._idle_streams.get()
        try:
            stream.synchronize()  # a batch that failed may have left work on it
            with torch.cuda.stream(stream):
                yield
        finally:
            self._idle_streams.put(stream)

    @contextmanager
    def turn_at_network(self) -> Iterator[None]:
        """The lock orders the launches, and the event makes the GPU keep that order."""
        with super().turn_at_network():
            self._network_is_free.wait()
            try:
                yield
            finally:
                self._network_is_free.record()
