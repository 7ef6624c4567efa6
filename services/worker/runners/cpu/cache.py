"""What the CPU kernels keep between steps: pages of keys and values, and the recurrent layers' states.

A page or a state is contiguous across layers, so that the unused ones stay untouched and take no memory.
"""

from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from draftmesh.cython_ext.cpu.program import COLUMNS, PAGE_SIZE, delta_node_floats, head_page_bytes
from draftmesh.services.worker.runners.base import CacheMemory
from draftmesh.services.worker.runners.cache_plan import BoundedLayers, CacheShape, plan_capacity
from draftmesh.services.worker.runners.cpu.weights import Arena, round_up
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.specs import AttentionSpec, GatedDeltaSpec

Key = TypeVar("Key", bound=Hashable)


class CacheLayout:
    """The number of elements that each layer has in a page, in a state, and for a draft node."""

    def __init__(self, config: DecoderConfig, settings: EngineSettings, dtype: DTypeLike) -> None:
        limit = config.length_limit(settings.max_model_len)
        longest = settings.max_model_len or limit
        self.full: dict[int, int] = {}
        self.sliding: dict[int, int] = {}
        self.states: dict[tuple[int, str], int] = {}
        self.nodes: dict[tuple[int, str], int] = {}
        window, element_bytes = 0, np.dtype(dtype).itemsize
        for layer, spec in enumerate(config.mixers()):
            if not isinstance(spec, AttentionSpec):
                channels = self.nodes[layer, "convolution"] = round_up(spec.channels, COLUMNS)
                self.states[layer, "convolution"] = (spec.taps - 1) * channels
            elif spec.reads_layer is None:
                slides = spec.window is not None and spec.window < longest
                page_bytes = spec.kv_heads * head_page_bytes(spec.head_dim, element_bytes)
                (self.sliding if slides else self.full)[layer] = page_bytes // element_bytes
                window = max(window, (spec.window or 0) * slides)
            if isinstance(spec, GatedDeltaSpec):
                self.states[layer, "delta"] = spec.value_heads * spec.key_dim * spec.value_dim
                self.nodes[layer, "delta"] = spec.value_heads * delta_node_floats(spec.key_dim, spec.value_dim)
        token_bytes, window_token_bytes = (
            sum(layers.values()) * element_bytes // PAGE_SIZE for layers in (self.full, self.sliding)
        )
        state_bytes = 4 * sum(self.states.values())
        bounded = BoundedLayers(window=window, window_token_bytes=window_token_bytes, state_bytes=state_bytes)
        self.shape = CacheShape(token_bytes, limit, bounded)


class Cache:
    def __init__(self, config: DecoderConfig, settings: EngineSettings, dtype: DTypeLike) -> None:
        layout = CacheLayout(config, settings, dtype)
        shape = layout.shape
        self.capacity = plan_capacity(settings, shape.token_bytes, shape.model_limit, bounded=shape.bounded)
        full, sliding = (layout.full, layout.sliding) if self.capacity.window else (layout.full | layout.sliding, {})
        self.sliding_layers = set(sliding)
        pages, full_pages = _columns(self.capacity.pages, full, dtype)
        window_pages, sliding_pages = _columns(self.capacity.window_pages, sliding, dtype)
        self.pages = full_pages | sliding_pages
        states, self.states = _columns(self.capacity.states, layout.states, np.float32)
        names = ascii((PAGE_SIZE, np.dtype(dtype).name, full, sliding, self.capacity.window, layout.states))
        self.memory = CacheMemory(pages=pages, window_pages=window_pages, states=states, layout=names)
        _, self.nodes = _columns(settings.batch().tokens, layout.nodes, np.float32)
        """The recurrent layers' inputs for the last pass's draft nodes.

        The next pass replays the accepted nodes from them.
        """


def _columns(
    rows: int, widths: Mapping[Key, int], dtype: DTypeLike
) -> tuple[NDArray[np.uint8], dict[Key, NDArray[Any]]]:
    """Allocates one array. Returns its bytes by row, and a view of [rows, width] into it for each key."""
    if not widths:
        return np.empty((rows, 0), np.uint8), {}
    whole = Arena().zeros((rows, sum(widths.values())), dtype)
    views = np.split(whole, np.cumsum(list(widths.values()))[:-1], axis=1)
    return whole.view(np.uint8), dict(zip(widths, views, strict=True))
