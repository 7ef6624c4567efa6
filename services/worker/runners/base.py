"""The interface through which the engine and the proposers run a model, on any device."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from draftmesh.services.worker.runners.batch import Batch, Floats
from draftmesh.services.worker.runners.cache_plan import Capacity
from draftmesh.services.worker.runners.output import StepOutput
from draftmesh.services.worker.settings import CPU_BATCH, BatchSizes
from draftmesh.shared.wire import GenerateRequest


@dataclass(frozen=True, kw_only=True, slots=True)
class Edits:
    """The changes that a request's bias, penalties and grammar make to its logits before the device samples.

    A token's three values are added, applied as the repetition penalty, and subtracted, in that order.
    """

    shared_tokens: NDArray[np.integer]
    shared_values: Floats  # [token, 3]: the same in every row
    varying_tokens: NDArray[np.integer]  # No token is both varying and shared.
    varying_values: Floats  # [row, token, 3]
    masks: list[bytes | None]
    """Each row's grammar mask, with one bit for each allowed token.

    The list is empty without a grammar, and a mask is None if its row stays `UNSAMPLED`.
    """


@dataclass(frozen=True, slots=True)
class DeviceSampling:
    """Everything that a device needs to sample a sequence's rows exactly as the request's sampler would."""

    request: GenerateRequest
    edits: Edits | None = None


@dataclass(frozen=True, kw_only=True)
class CacheMemory:
    """A runner's cache as bytes in main memory, each array as [slot, byte]."""

    pages: NDArray[np.uint8]
    window_pages: NDArray[np.uint8]
    states: NDArray[np.uint8]
    layout: str
    """Names all that decides the place of a value within a slot."""


SamplingOf = Callable[[int], DeviceSampling | None]
"""Takes the index of a sequence in the batch, and returns None if the caller needs that sequence's logits."""


def sample_on_host(sequence: int) -> None:
    """The `SamplingOf` for a caller that needs every sequence's logits."""


class Runner(ABC):
    """A model that is loaded on a device, with its KV cache."""

    def __init__(
        self, *, capacity: Capacity, vocab_size: int, fingerprint: str, default_batch: BatchSizes = CPU_BATCH
    ) -> None:
        self.capacity = capacity
        self.vocab_size = vocab_size
        self.fingerprint = fingerprint
        self.default_batch = default_batch
        self.mtp_head: Runner | None = None
        """The model's own MTP head, if it was loaded. Its batches carry `Batch.input_hidden`."""
        self.cache_memory: CacheMemory | None = None
        """The cache, if other threads may read and write the slots that no pass uses. --cache-dir needs it."""
        self.head_layers: tuple[int, ...] = ()
        """The layers that a trained head reads, if the outputs have their hidden states at least for output rows."""
        self.expert_share = 0.0
        """The share of one row's weights that the experts of `chosen_experts` make up, or 0 if it knows of none."""

    @property
    def is_on_cpu(self) -> bool:
        return "/cpu/" in self.fingerprint

    @abstractmethod
    def run(self, batch: Batch, sampling_of: SamplingOf = sample_on_host, /) -> StepOutput:
        """Runs one forward pass, which also writes the batch's keys, values and recurrent states to the cache.

        A runner that can sample on its device calls `sampling_of` while the device is busy. Others never call it.
        """

    def time_pass(self, batch: Batch) -> float:
        """Measures how many seconds a decode step spends in `run` for `batch`. The cache is left with junk."""
        sampling = DeviceSampling(GenerateRequest(prompt_ids=[0], max_tokens=1))
        started = time.perf_counter()
        self.run(batch, lambda _: sampling)
        return time.perf_counter() - started

    def chosen_experts(self, rows: int) -> bytearray:
        """Returns a 1 for each expert that a row chose in the last pass, which had `rows` rows, as [row, expert]."""
        return bytearray()

    def use_threads(self, threads: int) -> None:  # noqa: B027 - `CoreShare` itself limits the CPU kernels
        """Tells a runner with threads of its own how many of them its next passes may use."""

    def check_device(self) -> None:  # noqa: B027 - a CPU cannot be lost
        """Raises if a fault has made the device unusable."""
