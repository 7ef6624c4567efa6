"""Dividing the cache's memory into the pages and states that the engine's page pool hands out, on any device."""

from dataclasses import dataclass, replace

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.runners.batch import PAGE_SIZE, pages_for
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.memory import GIB

USUAL_CACHE_BYTES = 4 * GIB
"""A cache in main memory that serves most traffic well. Only long or many requests make a default one grow past it."""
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
    prefix_pages: int | None = None
    """While requests are short, cached prefixes are evicted sooner than more than this many pages take memory."""

    def first_visible(self, position: int) -> int:
        """Returns the index of the first page that a sliding layer reads for a token at `position`."""
        return max(0, position + 1 - self.window) // PAGE_SIZE if self.window else 0


@dataclass(frozen=True, kw_only=True)
class BoundedLayers:
    """The memory needs of sliding and recurrent layers, which do not grow with the context."""

    window: int = 0
    """The longest window of any sliding layer, in tokens."""
    window_token_bytes: int = 0
    """The size of one token's keys and values in all sliding layers."""
    state_bytes: int = 0
    """The size of one sequence's state in all recurrent layers."""


@dataclass(frozen=True)
class CacheShape:
    """What a model's cache needs, whatever its size."""

    token_bytes: int
    """The size of one token's keys and values in the layers that keep every token."""
    model_limit: int
    bounded: BoundedLayers = BoundedLayers()

    def divide(self, total_bytes: int, settings: EngineSettings) -> Capacity:
        """Returns what a cache of this size holds. Its `max_model_len` may be less than --max-model-len, or even 0.

        The `bounded` layers get up to half of the cache, and less if the context needs the rest.
        """
        bounded, page_bytes = self.bounded, self.token_bytes * PAGE_SIZE
        window, window_page_bytes = bounded.window, bounded.window_token_bytes * PAGE_SIZE
        one_window = pages_for(window + settings.batch().tokens) + 2
        bounded_bytes = total_bytes - 2**20
        if page_bytes:
            bounded_bytes = min(total_bytes // 2, total_bytes - pages_for(settings.max_model_len or 0) * page_bytes)
        if not settings.kv_cache_gb:
            beyond_context = total_bytes - pages_for(settings.max_model_len or self.model_limit) * page_bytes
            enough = max(USUAL_CACHE_BYTES // 2, _LEAST_STATES * one_window * window_page_bytes)
            bounded_bytes = min(bounded_bytes, max(enough, beyond_context))

        states = 0
        if bounded.state_bytes:
            states = max(_LEAST_STATES, min(bounded_bytes // bounded.state_bytes, _MOST_STATES))
        if window and one_window * window_page_bytes <= bounded_bytes:
            window_pages = min(bounded_bytes // window_page_bytes, _MOST_WINDOWS * one_window)
        else:  # A cache this small holds more tokens if the sliding layers share the other layers' pages.
            page_bytes, window, window_pages = page_bytes + window_page_bytes, 0, 0

        free_bytes = total_bytes - states * bounded.state_bytes - window_pages * window_page_bytes
        pages = max(0, free_bytes) // (page_bytes or 1)
        if not page_bytes:  # No layer attends to every token, so pages serve only as the keys of cached prefixes.
            pages = min(pages, _MOST_EMPTY_CONTEXTS * pages_for(self.model_limit))
        length = min(settings.max_model_len or self.model_limit, pages * PAGE_SIZE)
        prefix_pages = pages if settings.kv_cache_gb else min(pages, USUAL_CACHE_BYTES // (page_bytes or 1))
        return Capacity(pages, length, window, window_pages, states, prefix_pages)

    def require_length(self, settings: EngineSettings) -> None:
        if (length := settings.max_model_len or 0) > self.model_limit:
            raise DraftmeshError(
                f"--max-model-len is {length}, but this model can be served up to {self.model_limit} tokens."
            )


def plan_capacity(
    settings: EngineSettings,
    token_bytes: int,
    model_limit: int,
    spare_gb: float | None = None,
    bounded: BoundedLayers = BoundedLayers(),
) -> Capacity:
    """Sizes the cache, which must hold at least one request of the greatest length.

    `spare_gb` is a GPU's free memory. The other arguments are those of a `CacheShape`.
    """
    shape = CacheShape(token_bytes, model_limit, bounded)
    shape.require_length(settings)
    default_gb = (settings.planned_cache_gb or USUAL_CACHE_BYTES / GIB) if spare_gb is None else spare_gb
    size_gb = settings.kv_cache_gb or default_gb
    capacity = shape.divide(int(size_gb * GIB), settings)
    length, held = settings.max_model_len or min(model_limit, PAGE_SIZE), capacity.pages * PAGE_SIZE
    if length > held and spare_gb is not None and not settings.kv_cache_gb:
        raise DraftmeshError(
            f"The GPU's free memory holds a KV cache of {held} tokens, fewer than one request of "
            f"{length}; lower --max-model-len or --max-batch-tokens."
        )
    if length > held:
        raise DraftmeshError(
            f"A KV cache of {size_gb:g} GiB holds {held} tokens, fewer than one request of "
            f"{length}; raise --kv-cache-gb or lower --max-model-len."
        )
    # A GPU's cache is allocated whole, so nothing is saved by leaving a part of it unused.
    return capacity if spare_gb is None else replace(capacity, prefix_pages=None)
