"""What the engine needs of a model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.runners.batch import PAGE_SIZE, Batch, pages_for
from draftmesh.services.worker.settings import CPU_BATCH, BatchSizes, EngineSettings
from draftmesh.shared.wire import GenerateRequest

Floats = NDArray[np.float32]
Forward = Callable[[Batch], Floats]
"""Writes the batch's keys and values, and gives logits [output row, vocabulary] that last until the next call."""
ForwardPart = Callable[[Batch], float]
"""For timing: runs a few layers, other ones at each call, and gives their share of a whole pass's work."""

PROPOSER_ROWS = 384
"""The most in one pass of a draft model or an MTP head."""
_PROPOSER_CACHE_GB = 1.0
_KV_CACHE_GB = 4.0
_NAMED_CONTEXTS = 16


@dataclass(frozen=True, slots=True)
class DeviceSamples:
    """Tokens sampled on the device, returned in place of a sequence's logits."""

    tokens: list[int]
    """For each row, its sample, or -1 if its logits have no finite maximum."""
    top_ids: NDArray[np.int32]  # [row, rank]
    top_logits: Floats  # [row, rank]


UNSAMPLED = -2
"""In place of a node's sample, if its grammar mask could not be made ahead of time."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Edits:
    """What a request's bias, penalties and grammar do to its rows of logits, before a device samples from them.

    A token's three values are added, applied as the repetition penalty, and subtracted, in that order.
    """

    shared_tokens: NDArray[np.integer]
    shared_values: Floats  # [token, 3]: the same in every row
    varying_tokens: NDArray[np.integer]  # none of which is shared
    varying_values: Floats  # [row, token, 3]
    masks: list[bytes | None]
    """Empty without a grammar. For each row, a bit for each allowed token; None if the row is `UNSAMPLED`."""


class ForwardAndSample(Protocol):
    def __call__(
        self, batch: Batch, requests: list[GenerateRequest | None], edits_of: Callable[[int], Edits | None] = ..., /
    ) -> list[Floats | DeviceSamples]:
        """Like `Forward`, with a result for each sequence: samples if it is given the sequence's request, else logits.

        `edits_of` takes a sequence's index, and is called while the device runs.
        """


@dataclass(frozen=True)
class Capacity:
    pages: int
    max_model_len: int
    window: int = 0
    """If not 0, sliding layers have `window_pages` of their own, and look back over at most this many tokens."""
    window_pages: int = 0
    states: int = 0
    """Of the recurrent layers: one for each running sequence, and the rest for snapshots."""


@dataclass(frozen=True, kw_only=True)
class Model:
    forward: Forward
    capacity: Capacity
    vocab_size: int
    fingerprint: str
    forward_and_sample: ForwardAndSample | None = None
    forward_part: ForwardPart | None = None
    mtp: "MtpHead | None" = None
    default_batch: BatchSizes = CPU_BATCH
    check_device: Callable[[], None] = lambda: None
    """Raises if a fault has made the device unusable."""


@dataclass(frozen=True, kw_only=True)
class MtpHead:
    """The arrays hold one hidden state for each row, and last until the next pass."""

    model: Model
    """Its logits are those of the first `model.vocab_size` tokens."""
    embedded_tokens: int
    served_hidden: Floats
    """Of every row of the served model's pass."""
    inputs: Floats
    """To be filled before a pass of the head."""
    outputs: Floats
    """Of that pass's output rows."""


def proposer_settings(settings: EngineSettings) -> EngineSettings:
    return replace(
        settings,
        max_batch_tokens=PROPOSER_ROWS,
        kv_cache_gb=_PROPOSER_CACHE_GB,
        max_model_len=None,
        draft_model=None,
        mtp=False,
    )


def cache_bytes(settings: EngineSettings) -> int:
    """On a CPU."""
    return int((settings.kv_cache_gb or _KV_CACHE_GB) * 2**30)


def plan_capacity(
    settings: EngineSettings, token_bytes: int, model_limit: int, spare_gb: float | None = None, taken_bytes: int = 0
) -> Capacity:
    """Sizes the KV cache, which must hold at least one request of the greatest length.

    `spare_gb` is what a GPU has left for it. `taken_bytes` of it go to something else than pages.
    """
    size_gb = settings.kv_cache_gb or (_KV_CACHE_GB if spare_gb is None else spare_gb)
    pages = max(0, int(size_gb * 2**30) - taken_bytes) // (token_bytes * PAGE_SIZE or 1)
    if not token_bytes:  # No layer attends to everything, so pages only name the cached prefixes.
        pages = min(pages, _NAMED_CONTEXTS * pages_for(model_limit))
    length = settings.max_model_len or min(model_limit, max(pages, 1) * PAGE_SIZE)
    if length > model_limit:
        raise DraftmeshError(f"--max-model-len is {length}, but this model can be served up to {model_limit} tokens.")
    if length > pages * PAGE_SIZE and spare_gb is not None and not settings.kv_cache_gb:
        raise DraftmeshError(
            f"The GPU's free memory holds a KV cache of {pages * PAGE_SIZE} tokens, fewer than one request of "
            f"{length}; lower --max-model-len or --max-batch-tokens."
        )
    if length > pages * PAGE_SIZE:
        raise DraftmeshError(
            f"A KV cache of {size_gb:g} GiB holds {pages * PAGE_SIZE} tokens, fewer than one request of "
            f"{length}; raise --kv-cache-gb or lower --max-model-len."
        )
    return Capacity(pages, length)
