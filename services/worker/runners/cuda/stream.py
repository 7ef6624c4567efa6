"""CUDA streams, graphs and pinned copies. Under Triton's interpreter on a CPU, each falls back to a plain call."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


class Stream:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._cuda = device.type == "cuda"

    def current(self) -> AbstractContextManager[object]:
        """Triton launches on the calling thread's current device, wherever the tensors are."""
        return torch.cuda.device(self.device) if self._cuda else nullcontext()

    def staging_for(self, tensor: Tensor) -> Tensor:
        """Host memory that can be copied to `tensor` without waiting."""
        return torch.zeros(tensor.shape, dtype=tensor.dtype, pin_memory=self._cuda)

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Captures `launch`, which may neither allocate nor synchronize, as a CUDA graph."""
        if not self._cuda:
            return launch
        launch()  # Kernels are compiled and loaded on first use, which a capture forbids.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            launch()
        return graph.replay

    def read(self, *tensors: Tensor) -> list[Tensor]:
        """Copies to pinned host memory, and waits once for that and for everything before it."""
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        if self._cuda:
            torch.cuda.current_stream(self.device).synchronize()
        return copies
