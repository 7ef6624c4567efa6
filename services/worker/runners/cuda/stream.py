"""CUDA streams, graphs and pinned copies. Under Triton's interpreter on a CPU, each falls back to a plain call."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


class Stream:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._cuda = device.type == "cuda"
        self._queued: Any = None

    def current(self) -> AbstractContextManager[object]:
        """Makes this GPU current, because Triton launches on the current device, wherever the tensors are."""
        return torch.cuda.device(self.device) if self._cuda else nullcontext()

    def staging_for(self, tensor: Tensor) -> Tensor:
        """Allocates pinned host memory, which can be copied to `tensor` without waiting."""
        return torch.zeros(tensor.shape, dtype=tensor.dtype, pin_memory=self._cuda)

    def upload(self, values: NDArray[Any]) -> Tensor:
        """Starts a copy to the device without waiting for it.

        torch keeps the pinned copy until the device has read it.
        """
        tensor = torch.from_numpy(values)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self._cuda else tensor

    def stay_one_step_ahead(self) -> None:
        """Waits for what was queued before the previous call, and so keeps the queue short without emptying it."""
        if self._cuda:
            earlier, self._queued = self._queued, torch.cuda.current_stream(self.device).record_event()
            if earlier is not None:
                earlier.synchronize()

    def check(self) -> None:
        """Raises if the GPU is lost. After an illegal access or an ECC error, every CUDA call of this process fails."""
        if self._cuda:
            torch.cuda.synchronize(self.device)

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
