"""A step on the device: copy the batch in, replay a graph, sample, and read the results."""

import bisect
from collections.abc import Sequence
from functools import partial
from itertools import cycle

import numpy as np
import torch
import triton
from torch import Tensor

from draftmesh.cython_ext.sampling.logits import noise_key
from draftmesh.services.worker.models.decoder import Decoder
from draftmesh.services.worker.runners.base import Edits, Runner, SamplingOf, sample_on_host
from draftmesh.services.worker.runners.batch import Batch, Floats
from draftmesh.services.worker.runners.cache_plan import Capacity
from draftmesh.services.worker.runners.cuda import sampling
from draftmesh.services.worker.runners.cuda.edits import apply_edits
from draftmesh.services.worker.runners.cuda.kernels import KERNEL_REVISION, CudaKernels, Matrix, Rows
from draftmesh.services.worker.runners.cuda.stream import Stream
from draftmesh.services.worker.runners.output import UNSAMPLED, DeviceSamples, HostLogits, SequenceOutput, StepOutput
from draftmesh.services.worker.settings import CUDA_BATCH, BatchSizes
from draftmesh.shared.wire import GenerateRequest

_NO_EDITS = Edits(
    shared_tokens=np.empty(0, np.int32),
    shared_values=np.empty((0, 3), np.float32),
    varying_tokens=np.empty(0, np.int32),
    varying_values=np.empty((1, 0, 3), np.float32),
    masks=[],
)


def padded_sizes(max_rows: int) -> list[int]:
    """Returns the row counts that get a graph: the powers of two, and from 48 on the midpoints between them."""
    sizes = (size for bits in range(max_rows.bit_length()) for size in (1 << bits, 48 << bits))
    return [*sorted(size for size in sizes if size < max_rows), max_rows]


def _fingerprint(device: torch.device, dtype: torch.dtype) -> str:
    """The compiler chooses instructions for the GPU, so both its version and the GPU's decide the bits."""
    target = "sm_{}{}".format(*torch.cuda.get_device_capability(device)) if device.type == "cuda" else "interpreter"
    arithmetic = str(dtype).removeprefix("torch.")
    return f"fast-{KERNEL_REVISION}/{device.type}/{target}+triton-{triton.__version__}/{arithmetic}"


class CudaRunner(Runner):
    """Runs batches as CUDA graphs.

    At most one step is in flight while the next is packed, so two staging buffers take turns.
    """

    def __init__(
        self,
        network: Decoder[Rows, Matrix, Tensor],
        kernels: CudaKernels,
        stream: Stream,
        capacity: Capacity,
        sizes: BatchSizes = CUDA_BATCH,
    ) -> None:
        """Allocates the KV cache, and captures a graph for each padded batch size."""
        kernels.allocate_cache(capacity, sizes.sequences)
        fingerprint = _fingerprint(stream.device, kernels.cache.dtype)
        super().__init__(
            capacity=capacity, vocab_size=kernels.logits.shape[1], fingerprint=fingerprint, default_batch=sizes
        )
        self._kernels, self._stream = kernels, stream
        # A graph holds only the weights' addresses, so this reference keeps their memory alive.
        self._network = network
        max_rows = len(kernels.logits)
        self._rules = torch.zeros(max_rows, sampling.RULE_WIDTH, dtype=torch.float64, device=stream.device)
        self._results = torch.zeros(max_rows, sampling.RESULT_WIDTH, dtype=torch.int32, device=stream.device)
        self._staged_inputs = cycle([stream.staging_for(kernels.inputs) for _ in range(2)])
        self._staged_rules = stream.staging_for(self._rules)

        def launch(rows: int) -> None:
            kernels.begin(rows)
            network.forward()

        self._sizes = padded_sizes(max_rows)
        with stream.current():
            self._graphs = [stream.capture(partial(launch, rows)) for rows in self._sizes]
            # These calls compile the sampling kernels now, so that no request waits for the compiler.
            sampling.sample_token(kernels.logits[:1], self._rules, self._results)
            apply_edits(kernels.logits[:1], {0: _NO_EDITS}, stream.upload)

    def run(self, batch: Batch, sampling_of: SamplingOf = sample_on_host, /) -> StepOutput:
        spans = batch.output_spans
        with self._stream.current():
            logits = self._launch(batch)
            if not batch.output_rows:  # There is nothing to read, so the host goes on to the prompts' next chunks.
                self._stream.stay_one_step_ahead()
                empty = HostLogits(np.empty(logits.shape, np.float32))
                return StepOutput([empty] * len(spans), self._read_hidden, is_pending=True)
            # The device is busy with the model while the host makes the masks, the penalties and the rules.
            plans = [sampling_of(index) for index in range(len(spans))]
            requests = [plan.request if plan else None for plan in plans]
            edits = {span.start: plan.edits for plan, span in zip(plans, spans, strict=True) if plan and plan.edits}
            if edits:
                apply_edits(logits, edits, self._stream.upload)
            results = self._sample(logits, batch, requests, spans)
            wanted = [logits[span] for request, span in zip(requests, spans, strict=True) if request is None]
            table, *fetched = (tensor.numpy() for tensor in self._stream.read(results, *wanted))
        tokens, top_ids, top_logits = sampling.unpack(table)
        for first, own in edits.items():
            for row, mask in enumerate(own.masks, first):
                tokens[row] = UNSAMPLED if mask is None else tokens[row]
        rows = iter(fetched)
        sequences: list[SequenceOutput] = [
            DeviceSamples(tokens[span], top_ids[span], top_logits[span]) if request else HostLogits(next(rows))
            for request, span in zip(requests, spans, strict=True)
        ]
        return StepOutput(sequences, self._read_hidden)

    def check_device(self) -> None:
        self._stream.check()

    def _read_hidden(self, layer: int, rows: Sequence[int]) -> Floats:
        with self._stream.current():
            [hidden] = self._stream.read(self._kernels.hidden_states(layer)[list(rows)])
        return hidden.numpy()

    def _launch(self, batch: Batch) -> Tensor:
        staged = next(self._staged_inputs)
        used = self._kernels.layout.fill(batch, staged.numpy())
        self._kernels.inputs[:used].copy_(staged[:used], non_blocking=True)
        self._graphs[bisect.bisect_left(self._sizes, len(batch.tokens))]()
        return self._kernels.logits[: len(batch.output_rows)]

    def _sample(
        self, logits: Tensor, batch: Batch, requests: list[GenerateRequest | None], spans: list[slice]
    ) -> Tensor:
        count, vocab_size = logits.shape
        if not count or not any(requests):
            return self._results[:0]
        rules = self._staged_rules.numpy()[:count]
        rules[:] = 0  # Rows that the host samples get the greedy rule, which is the least work.
        keys = np.zeros(count, np.uint64)
        for request, span in zip(requests, spans, strict=True):
            if request:
                rules[span, :-2] = sampling.rule_of(request.sampling, vocab_size)
                last = len(request.prompt_ids) - 1  # This position gives the first token of the output.
                # Earlier rows are outputs only for `draftmesh train`, which does not use their samples.
                positions = (max(0, batch.positions[row] - last) for row in batch.output_rows[span])
                keys[span] = [noise_key(request.seed, request.sample_index, position) for position in positions]
        rules[:, -1], rules[:, -2] = np.divmod(keys, 2**32)
        self._rules[:count].copy_(self._staged_rules[:count], non_blocking=True)
        sampling.sample_token(logits, self._rules, self._results)
        return self._results[:count]
