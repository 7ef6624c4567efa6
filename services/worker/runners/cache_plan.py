"""Dividing the cache's memory into the pages and states that the engine's page pool hands out, on any device."""

from dataclasses import dataclass

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.runners.batch import PAGE_SIZE, pages_for
from draftmesh.services.worker.settings import EngineSettings

_DEFAULT_CPU_CACHE_GB = 4.0
_LEAST_STATES, _MOST_STATES = 2, 1024
_MOST_WINDOWS = 32  # The sliding layers' pages hold the windows of at most this many requests.
_MOST_EMPTY_CONTEXTS = 16  # Pages that take no memory are limited to this many contexts of full length.


@dataclass(frozen=True)
class Capacity:
    """How much a runner's cache holds."""

    pages: int
    max_model_len: int
    window: int = 0
    """If not 0, sliding layers have `window_pages` of their own, and look back over at most this many tokens."""
    window_pages: int = 0
    states: int = 0
    """The number of recurrent states. Each running sequence takes one, and the rest hold state snapshots."""


@dataclass(frozen=True, kw_only=True)
class BoundedLayers:
    """The memory needs of sliding and recurrent layers, which do not grow with the context."""

    window: int = 0
    """The longest window of any sliding layer, in tokens."""
    window_token_bytes: int = 0
    """The size of one token's keys and values in all sliding layers."""
    state_bytes: int = 0
    """The size of one sequence's state in all recurrent layers."""


def plan_capacity(
    settings: EngineSettings,
    token_bytes: int,
    model_limit: int,
    spare_gb: float | None = None,
    bounded: BoundedLayers = BoundedLayers(),
) -> Capacity:
    """Sizes the cache, which must hold at least one request of the greatest length.

    `token_bytes` is the size of one token's keys and values in the layers that keep every token, and `spare_gb` is a
    GPU's free memory. The `bounded` layers get up to half of the cache, and less if --max-model-len needs the rest.
    """
    size_gb = settings.kv_cache_gb or (_DEFAULT_CPU_CACHE_GB if spare_gb is None else spare_gb)
    total_bytes, page_bytes = int(size_gb * 2**30), token_bytes * PAGE_SIZE
    bounded_bytes = total_bytes - 2**20
    if page_bytes:
        bounded_bytes = min(total_bytes // 2, total_bytes - pages_for(settings.max_model_len or 0) * page_bytes)

    states = max(_LEAST_STATES, min(bounded_bytes // bounded.state_bytes, _MOST_STATES)) if bounded.state_bytes else 0
    window, window_page_bytes = bounded.window, bounded.window_token_bytes * PAGE_SIZE
    one_window = pages_for(window + settings.batch().tokens) + 2
    if window and one_window * window_page_bytes <= bounded_bytes:
        window_pages = min(bounded_bytes // window_page_bytes, _MOST_WINDOWS * one_window)
    else:  # A cache this small holds more tokens if the sliding layers share the other layers' pages.
        page_bytes, window, window_pages = page_bytes + window_page_bytes, 0, 0

    free_bytes = total_bytes - states * bounded.state_bytes - window_pages * window_page_bytes
    pages = max(0, free_bytes) // (page_bytes or 1)
    if not page_bytes:  # No layer attends to every token, so pages serve only as the keys of cached prefixes.
        pages = min(pages, _MOST_EMPTY_CONTEXTS * pages_for(model_limit))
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
    return Capacity(pages, length, window, window_pages, states)
