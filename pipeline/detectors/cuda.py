"""The part of the batched engine that only a GPU can run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue

import torch
from torch import Tensor

from pipeline.core.errors import UsageError
from pipeline.detectors.batched import BATCH_SIZE, BatchedDetector, BatchNetwork
from pipeline.detectors.processing import Processing

_WARM_UP_RUNS = 3


def cuda_device() -> torch.device:
    """The GPU to put a network on, or an error that says why there is none."""
    if not torch.cuda.is_available():
        raise UsageError(
            "This machine was asked for a GPU that torch cannot use. "
            "Install a CUDA build of torch and its driver, or use --device cpu."
        )
    return torch.device("cuda")


class CudaDetector(BatchedDetector):
    device = torch.device("cuda")

    def __init__(
        self,
        processing: Processing,
        network: BatchNetwork,
        threads: int,
        batch_size: int = BATCH_SIZE,
        *,
        record: bool = True,
    ) -> None:
        """Pass `record=False` for a network that a CUDA graph cannot hold: one that copies to or
        from the host, or runs outside torch."""
        self._record = record
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False  # or fp32 would be no reference
        super().__init__(processing, network, threads, batch_size)
        self._network_is_free = torch.cuda.Event()
        self._network_is_free.record()
        self._idle_streams: SimpleQueue[torch.cuda.Stream] = SimpleQueue()
        for _ in range(threads):
            self._idle_streams.put(torch.cuda.Stream())

    def compile(self, pixels: Tensor) -> Callable[[], Sequence[Tensor]]:
        """Record the network and the decoding as one CUDA graph, which then costs one launch."""
        torch.cuda.empty_cache()
        if not self._record:
            self._network(pixels)  # shows now whether a batch of this size fits
            return super().compile(pixels)
        # cuDNN picks its kernels in the first runs, which cannot be done while recording.
        warm_up = torch.cuda.Stream()
        warm_up.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(warm_up):
            for _ in range(_WARM_UP_RUNS):
                self._network(pixels)
        torch.cuda.current_stream().wait_stream(warm_up)

        recording = torch.cuda.CUDAGraph()
        with torch.cuda.graph(recording):
            outputs = self._network(pixels)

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
