"""Paged tree attention in plain torch, in the form that transformers calls."""

from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftmesh.services.worker.runners.batch import PAGE_SIZE, Batch


@dataclass(frozen=True)
class _SequenceView:
    rows: slice
    slots: Tensor  # [key]
    visible: Tensor  # [row, key]
    distance: Tensor  # [row, key], in positions


def to_indices(values: "array[int]", device: torch.device) -> Tensor:
    return torch.from_numpy(np.array(values, np.int64)).to(device)


def _view(batch: Batch, sequence: int, device: torch.device) -> _SequenceView:
    start, end = batch.starts[sequence : sequence + 2]
    cached, positions = batch.positions[start], np.array(batch.positions[start:end])
    index = np.arange(cached + end - start)
    visible = index <= index[cached:, None]
    for row, parent in enumerate(batch.parents[start:end]):
        if parent >= 0:
            visible[row] = visible[parent - start] | (index == cached + row)
    slots = np.asarray(batch.pages)[sequence * batch.pages_stride + index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE
    distance = positions[:, None] - np.concatenate([index[:cached], positions])
    return _SequenceView(slice(start, end), *(torch.from_numpy(part).to(device) for part in (slots, visible, distance)))


class PagedStep:
    """One batch's layout in `cache`, which holds a (keys, values) pair of [slot, KV head, dim] for each layer."""

    def __init__(self, batch: Batch, cache: list[tuple[Tensor, Tensor]]) -> None:
        device = cache[0][0].device
        self.cache = cache
        self.slots = to_indices(batch.slots, device)
        self.sequences = [_view(batch, sequence, device) for sequence in range(len(batch.starts) - 1)]
        if batch.moves:
            # No move reads a slot that an earlier move wrote, so all sources can be read before any target is written.
            sources, targets = to_indices(batch.moves, device).view(-1, 2).T
            for layer in cache:
                for held in layer:
                    held[targets] = held[sources]


def paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    step: PagedStep,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [1, head, row, dim] and gives [1, row, head, dim]."""
    keys, values = step.cache[module.layer_idx]
    keys[step.slots], values[step.slots] = key[0].transpose(0, 1), value[0].transpose(0, 1)
    grouped = torch.unflatten(query[0], 0, (key.shape[1], -1))  # [KV head, group, row, dim]
    results = []
    for view in step.sequences:
        # Qwen2's scores reach the thousands, where bfloat16 has steps of 8 and more.
        scores = torch.einsum("hgrd,khd->hgrk", grouped[:, :, view.rows].float(), keys[view.slots].float())
        scores *= query.shape[-1] ** -0.5 if scaling is None else scaling
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        visible = view.visible & (view.distance < sliding_window) if sliding_window else view.visible
        scores.masked_fill_(~visible, -torch.inf)
        if s_aux is not None:  # An attention sink adds a score to the softmax, but has no value vector.
            scores = torch.cat([scores, s_aux.view(*scores.shape[:2], 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
        weights = scores.softmax(-1)[..., : len(view.slots)].to(values.dtype)
        results.append(torch.einsum("hgrk,khd->rhgd", weights, values[view.slots]).flatten(1, 2))
    return torch.cat(results)[None], None
