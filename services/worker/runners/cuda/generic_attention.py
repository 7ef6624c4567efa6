"""The attention kernel, in the form that transformers calls."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftmesh.services.worker.runners.batch import PAGE_SIZE, Batch
from draftmesh.services.worker.runners.cuda import attention, kv_cache
from draftmesh.services.worker.runners.cuda.layout import Layout


def kernel_group(heads: int, cache: list[tuple[Tensor, Tensor]]) -> int | None:
    """Returns the most query heads for one KV head in any layer, or None if the kernel cannot run every layer."""
    group = max(heads // keys.shape[1] for keys, _ in cache)
    fits = (k.shape == v.shape and attention.supports(k.shape[2], group, k.dtype) for k, v in cache)
    return group if all(fits) else None


class KernelStep:
    """One batch's layout in `cache`, which holds a (keys, values) pair of [slot, KV head, dim] for each layer."""

    def __init__(self, batch: Batch, cache: list[tuple[Tensor, Tensor]], group: int) -> None:
        layout = Layout(
            max_rows=max(len(batch.tokens), len(batch.moves) // 2),
            max_sequences=len(batch.starts) - 1,
            max_model_len=batch.pages_stride * PAGE_SIZE,
            group=group,
        )
        flat = np.empty(layout.size, np.int32)
        used = layout.fill(batch, flat)
        self.cache = cache
        self.batch = layout.view(torch.from_numpy(flat[:used]).to(cache[0][0].device))
        if batch.moves:
            for layer in cache:
                for held in layer:
                    kv_cache.move(held[None], self.batch)


def kernel_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    step: KernelStep,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [1, head, row, dim] and gives [1, row, head, dim]."""
    keys, values = step.cache[module.layer_idx]
    queries = query[0].transpose(0, 1).contiguous()
    rows, heads, dim = queries.shape
    slots = step.batch.slots[:rows]
    keys[slots], values[slots] = key[0].transpose(0, 1), value[0].transpose(0, 1)
    out, partials = torch.empty_like(queries), attention.new_partials(rows, heads, dim, queries.device)
    attention.attend(
        queries,
        keys,
        values,
        step.batch,
        partials,
        out,
        scale=scaling,
        window=sliding_window,
        softcap=softcap,
        sinks=s_aux,
    )
    return out[None], None
