"""The `Runner` of the CPU kernels."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Protocol

import numpy as np

from draftmesh.cython_ext.cpu.program import COLUMNS, Rows
from draftmesh.services.worker.runners.base import Runner, SamplingOf, sample_on_host
from draftmesh.services.worker.runners.batch import Batch, Floats
from draftmesh.services.worker.runners.cpu.kernels import CpuKernels
from draftmesh.services.worker.runners.output import StepOutput


class Network(Protocol):
    """A decoder or a head."""

    hidden: dict[int, Rows]

    def forward(self) -> Rows: ...


class CpuRunner(Runner):
    """Records the network's forward pass once, as a program for the C kernels, and replays it for each batch."""

    def __init__(self, network: Network, kernels: CpuKernels, fingerprint: str) -> None:
        logits = network.forward()
        super().__init__(capacity=kernels.capacity, vocab_size=logits.width, fingerprint=fingerprint)
        self.network, self.kernels, self._hidden = network, kernels, network.hidden
        self._logits = logits.array.reshape(len(logits.array), -1)[:, : logits.width]
        memory = kernels.cache.memory
        self.cache_memory = replace(memory, layout=f"{kernels.instruction_set}/{memory.layout}")
        self._timed_spans = cycle(kernels.spans_for_timing())

    def run(self, batch: Batch, sampling_of: SamplingOf = sample_on_host, /) -> StepOutput:
        self.kernels.run(batch)
        return self._output(batch)

    def _output(self, batch: Batch) -> StepOutput:
        return StepOutput.of_logits(batch, self._logits, partial(self._read_hidden, batch))

    def time_pass(self, batch: Batch) -> float:
        """Times a few layers, other ones at each call. Whole passes would delay a large model's start by seconds."""
        spans, share = next(self._timed_spans)
        started = time.perf_counter()
        self.kernels.run(batch, spans)
        return (time.perf_counter() - started) / share

    def _read_hidden(self, batch: Batch, layer: int, rows: Sequence[int]) -> Floats:
        hidden = self._hidden[layer]
        blocks = hidden.array  # [row, block, column]
        values = np.empty((len(rows), *blocks.shape[1:]), np.float32)
        for index, row in enumerate(rows):  # For the few rows of a decode step, this is faster than an index array.
            values[index] = blocks[batch.output_rows.index(row) if hidden.outputs_only else row]
        return values.reshape(len(rows), blocks.shape[1] * COLUMNS)[:, : hidden.width]
