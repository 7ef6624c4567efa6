"""What the CPU kernels keep between steps: pages of keys and values, and the recurrent layers' states.

A page or a state is contiguous across layers, so that the unused ones stay untouched and take no memory.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from draftmesh.cython_ext.cpu.program import COLUMNS, PAGE_SIZE, delta_node_floats
from draftmesh.services.worker.models.config import DecoderConfig
from draftmesh.services.worker.models.specs import AttentionSpec, GatedDeltaSpec
from draftmesh.services.worker.runners.base import Capacity, cache_bytes, plan_capacity
from draftmesh.services.worker.runners.batch import pages_for
from draftmesh.services.worker.runners.cpu.weights import Arena, round_up
from draftmesh.services.worker.settings import EngineSettings

Key = TypeVar("Key", bound=Hashable)

_STATES = range(2, 1024)
_WINDOWS = 32  # The sliding layers' pages hold at most this many requests' windows.


class Cache:
    def __init__(self, config: DecoderConfig, settings: EngineSettings, dtype: DTypeLike) -> None:
        limit = config.length_limit(settings.max_model_len)
        longest = settings.max_model_len or limit
        full: dict[int, int] = {}  # Elements in a page, by layer.
        sliding: dict[int, int] = {}
        states: dict[tuple[int, str], int] = {}
        nodes: dict[tuple[int, str], int] = {}
        window = 0
        for layer, spec in enumerate(config.mixers()):
            if not isinstance(spec, AttentionSpec):
                channels = nodes[layer, "convolution"] = round_up(spec.channels, COLUMNS)
                states[layer, "convolution"] = (spec.taps - 1) * channels
            elif spec.reads_layer is None:
                slides = spec.window is not None and spec.window < longest
                (sliding if slides else full)[layer] = (
                    spec.kv_heads * PAGE_SIZE * (spec.head_dim + round_up(spec.head_dim, COLUMNS))
                )
                window = max(window, (spec.window or 0) * slides)
            if isinstance(spec, GatedDeltaSpec):
                states[layer, "delta"] = spec.value_heads * spec.key_dim * spec.value_dim
                nodes[layer, "delta"] = spec.value_heads * delta_node_floats(spec.key_dim, spec.value_dim)
        page_bytes = (sum(layers.values()) * np.dtype(dtype).itemsize for layers in (full, sliding))
        self.capacity = _plan(settings, limit, window, *page_bytes, state_bytes=4 * sum(states.values()))
        if not self.capacity.window:
            full, sliding = full | sliding, {}
        self.sliding_layers = set(sliding)
        self.pages = _columns(self.capacity.pages, full, dtype) | _columns(self.capacity.window_pages, sliding, dtype)
        self.states = _columns(self.capacity.states, states, np.float32)
        self.nodes = _columns(settings.batch().tokens, nodes, np.float32)
        """What the last pass's drafted nodes left behind, for the accepted ones to be replayed."""


def _plan(
    settings: EngineSettings, limit: int, window: int, page_bytes: int, window_page_bytes: int, *, state_bytes: int
) -> Capacity:
    """States or sliding layers get up to half of the cache, and less if --max-model-len needs the rest."""
    total = cache_bytes(settings)
    share = (
        min(total // 2, total - pages_for(settings.max_model_len or 0) * page_bytes) if page_bytes else total - 2**20
    )
    states = max(_STATES.start, min(share // state_bytes, _STATES.stop)) if state_bytes else 0
    one_window = pages_for(window + settings.batch().tokens) + 2
    if not window or one_window * window_page_bytes > share:  # So small a cache holds more with one kind of page.
        page_bytes, window, window_pages = page_bytes + window_page_bytes, 0, 0
    else:
        window_pages = min(share // window_page_bytes, _WINDOWS * one_window)
    taken = states * state_bytes + window_pages * window_page_bytes
    capacity = plan_capacity(settings, page_bytes // PAGE_SIZE, limit, taken_bytes=taken)
    return replace(capacity, window=window, window_pages=window_pages, states=states)


def _columns(rows: int, widths: Mapping[Key, int], dtype: DTypeLike) -> dict[Key, NDArray[Any]]:
    """One array, cut into a view [rows, width] for each key."""
    if not widths:
        return {}
    whole = Arena().zeros((rows, sum(widths.values())), dtype)
    return dict(zip(widths, np.split(whole, np.cumsum(list(widths.values()))[:-1], axis=1), strict=True))
