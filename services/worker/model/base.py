"""What the engine needs of a model."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from draftmesh.cython_ext.cpu_kernels import PAGE_SIZE
from draftmesh.services.worker.batch import Batch
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.errors import DraftmeshError

Floats = NDArray[np.float32]
Forward = Callable[[Batch], Floats]
"""Writes the batch's keys and values, and gives logits [output row, vocabulary] that last until the next call."""


@dataclass(frozen=True)
class Capacity:
    pages: int
    max_model_len: int


@dataclass(frozen=True, kw_only=True)
class Model:
    forward: Forward
    capacity: Capacity
    vocab_size: int
    fingerprint: str


class UnsupportedModelError(DraftmeshError):
    """This model path cannot run the model. The other one may."""


def plan_capacity(settings: EngineSettings, token_bytes: int, model_limit: int) -> Capacity:
    """Sizes the KV cache, which must hold at least one request of the greatest length."""
    pages = int(settings.kv_cache_gb * 2**30) // (token_bytes * PAGE_SIZE)
    length = settings.max_model_len or min(model_limit, max(pages, 1) * PAGE_SIZE)
    if length > model_limit:
        raise DraftmeshError(f"--max-model-len is {length}, but this model can be served up to {model_limit} tokens.")
    if length > pages * PAGE_SIZE:
        raise DraftmeshError(
            f"A KV cache of {settings.kv_cache_gb:g} GiB holds {pages * PAGE_SIZE} tokens, fewer than one request of "
            f"{length}; raise --kv-cache-gb or lower --max-model-len."
        )
    return Capacity(pages, length)
