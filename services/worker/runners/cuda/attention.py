"""Paged tree attention, with the same bits for a token that is prefilled, decoded or verified.

Keys are cut into tiles by position, and tile t belongs to split t % SPLITS. One kernel runs a softmax through each
split's tiles in order, and another merges the splits in order. A key that a query cannot see has the weight 0 and
changes nothing. Every sum over keys is a tensor-core product of one shape, and multiplications are never fused with
additions, so the compiler has no order to choose.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftmesh.services.worker.runners.batch import PAGE_SIZE
from draftmesh.services.worker.runners.cuda import hardware, layout

_PAGE = tl.constexpr(PAGE_SIZE)
_SPLITS = tl.constexpr(layout.SPLITS)
_KEYS = tl.constexpr(layout.TILE_KEYS)
_QUERIES = tl.constexpr(layout.TILE_QUERIES)
_LOG2_E = tl.constexpr(math.log2(math.e))
# The running maximum starts at this value, because -inf would give NaN when subtracted from itself.
_NO_SCORE = tl.constexpr(-1e30)
_NO_WINDOW = 1 << 30


def supports(dim: int, group: int, dtype: torch.dtype) -> bool:
    return dim <= 256 and dim % 16 == 0 and group <= layout.TILE_QUERIES and dtype in (torch.bfloat16, torch.float16)


def new_partials(rows: int, heads: int, dim: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Allocates each split's weighted values, and its greatest score and sum of weights."""
    shape = rows, heads, layout.SPLITS
    return (
        torch.empty(*shape, dim, dtype=torch.float32, device=device),
        torch.empty(*shape, 2, dtype=torch.float32, device=device),
    )


@triton.jit
def _add_tile(
    state, query, keys, values, offsets, held, distances, scale, window, SOFTCAP: tl.constexpr, DIM: tl.constexpr
):
    """Adds one tile of keys to the running softmax. `offsets` and `held` are [key], and `distances` is [query, key]."""
    peak, mass, total = state
    dims = tl.arange(0, query.shape[1])[None, :]
    inside = held[:, None] & (dims < DIM)
    key = tl.load(keys + offsets[:, None] + dims, inside, 0.0)
    value = tl.load(values + offsets[:, None] + dims, inside, 0.0)
    scores = tl.dot(query, tl.trans(key))
    if SOFTCAP is None:
        scores *= scale * _LOG2_E
    else:
        scores = (1 - 2 / (1 + tl.exp(scores * (2 * scale / SOFTCAP)))) * (SOFTCAP * _LOG2_E)  # tanh
    scores = tl.where((distances >= 0) & (distances < window), scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    fade = tl.exp2(peak - new_peak)[:, None]
    weights = tl.exp2(scores - new_peak[:, None]).to(value.dtype)
    mass = tl.dot(weights, tl.full((_KEYS, 16), 1, tl.float32).to(value.dtype), mass * fade)
    return new_peak, mass, tl.dot(weights, value, total * fade)


@triton.jit
def _attend_splits(
    queries,
    keys,
    values,
    job_count,
    lists,
    positions,
    slots,
    parents,
    trunk_ends,
    page_tables,
    totals,
    statistics,
    scale,
    window,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    kv_head = tl.program_id(1)
    keys += kv_head * DIM
    values += kv_head * DIM
    members, dims = tl.arange(0, _QUERIES), tl.arange(0, DIM_BLOCK)[None, :]
    for job in range(tl.program_id(0), tl.load(job_count), tl.num_programs(0)):
        first_row, row_count = tl.load(lists + 4 * job), tl.load(lists + 4 * job + 1)
        split, gathered = tl.load(lists + 4 * job + 2), tl.load(lists + 4 * job + 3) != 0
        trunk_end, pages = tl.load(trunk_ends + first_row), lists + tl.load(page_tables + first_row)
        real = members // GROUP < row_count
        rows = first_row + tl.where(real, members // GROUP, 0)
        heads = (rows.to(tl.int64) * KV_HEADS + kv_head) * GROUP + members % GROUP
        query = tl.load(queries + heads[:, None] * DIM + dims, real[:, None] & (dims < DIM), 0.0)
        position = tl.load(positions + rows)

        # Slots outside [begin, end) are never read: they may hold anything, and 0 * NaN is not 0.
        begin, last = tl.maximum(tl.min(position) - window + 1, 0), tl.max(position)
        end = tl.minimum(last + 1, trunk_end)
        draft_tile = trunk_end // _KEYS
        first_tile = _next_tile(split, begin // _KEYS)
        shared_tiles = tl.where(gathered, draft_tile, tl.cdiv(end, _KEYS))
        state = (
            tl.full((_QUERIES,), _NO_SCORE, tl.float32),
            tl.zeros((_QUERIES, 16), tl.float32),
            tl.zeros((_QUERIES, DIM_BLOCK), tl.float32),
        )
        for tile in range(first_tile, shared_tiles, _SPLITS):
            index = tile * _KEYS + tl.arange(0, _KEYS)
            held = (index >= begin) & (index < end)
            offsets = _slots(pages, index, held).to(tl.int64) * (KV_HEADS * DIM)
            distances = position[:, None] - index[None, :]
            state = _add_tile(state, query, keys, values, offsets, held, distances, scale, window, SOFTCAP, DIM)

        # A node's ancestors take the places in the tile that they will have once they are committed.
        own_tiles = tl.where(gathered, last // _KEYS + 1, 0)
        for tile in range(tl.maximum(first_tile, _next_tile(split, draft_tile)), own_tiles, _SPLITS):
            index = tile * _KEYS + tl.arange(0, _KEYS)
            slot = _slots(pages, index, index < end)
            node, node_position = first_row, last
            while node_position >= trunk_end:
                slot = tl.where(index == node_position, tl.load(slots + node), slot)
                node = tl.load(parents + node)
                node_position -= 1
            offsets, held = slot.to(tl.int64) * (KV_HEADS * DIM), (index >= begin) & (index <= last)
            distances = position[:, None] - index[None, :]
            state = _add_tile(state, query, keys, values, offsets, held, distances, scale, window, SOFTCAP, DIM)

        # A shared job stores no result for the nodes that have a job of their own.
        has_own = (position >= trunk_end) & (_next_tile(split, draft_tile) <= position // _KEYS)
        kept, partial = real & (has_own == gathered), heads * _SPLITS + split
        peak, mass, total = state
        tl.store(totals + partial[:, None] * DIM + dims, total, kept[:, None] & (dims < DIM))
        tl.store(statistics + 2 * partial, peak, kept)
        tl.store(statistics + 2 * partial + 1, tl.max(mass, 1), kept)  # All columns of `mass` are equal.


@triton.jit
def _next_tile(split, tile):
    """Returns the split's first tile from `tile` on."""
    return tile + (split + _SPLITS - tile % _SPLITS) % _SPLITS


@triton.jit
def _slots(pages, index, held):
    return tl.load(pages + index // _PAGE, held, 0) * _PAGE + index % _PAGE


@triton.jit
def _merge_splits(
    totals,
    statistics,
    sinks,
    count,
    positions,
    out,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(count):
        head = tl.program_id(1) * HEADS_BLOCK + tl.arange(0, HEADS_BLOCK)[:, None]
        real, dims = head < HEADS, tl.arange(0, DIM_BLOCK)[None, :]
        partials, last_tile = (row * HEADS + head) * _SPLITS, tl.load(positions + row) // _KEYS
        if sinks is None:
            peak, mass = tl.full(head.shape, _NO_SCORE, tl.float32), tl.zeros(head.shape, tl.float32)
        else:  # An attention sink adds a score to the softmax, but has no value vector.
            peak, mass = tl.load(sinks + head, real, 0.0).to(tl.float32) * _LOG2_E, tl.full(head.shape, 1, tl.float32)
        total = tl.zeros((HEADS_BLOCK, DIM_BLOCK), tl.float32)
        for split in tl.static_range(_SPLITS):
            used, partial = real & (split <= last_tile), partials + split
            split_peak = tl.load(statistics + 2 * partial, used, _NO_SCORE)
            new_peak = tl.maximum(peak, split_peak)
            fade, weight = tl.exp2(peak - new_peak), tl.exp2(split_peak - new_peak)
            mass = mass * fade + tl.load(statistics + 2 * partial + 1, used, 0.0) * weight
            total = total * fade + tl.load(totals + partial * DIM + dims, used & (dims < DIM), 0.0) * weight
            peak = new_peak
        tl.store(out + (row * HEADS + head) * DIM + dims, total / tl.where(real, mass, 1.0), real & (dims < DIM))


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: layout.DeviceBatch,
    partials: tuple[Tensor, Tensor],
    out: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> None:
    """`queries` and `out` are [row, head, dim], and `keys` and `values` [slot, KV head, dim], all contiguous."""
    (rows, heads, dim), kv_heads = queries.shape, keys.shape[1]
    dim_block = triton.next_power_of_2(dim)
    tile_bytes = layout.TILE_KEYS * dim_block * keys.itemsize
    # Jobs vary in number from step to step, so a fixed set of programs takes them in turn.
    _attend_splits[max(rows, 4 * layout.SPLITS), kv_heads](
        *(queries, keys, values, batch.job_count, batch.lists),
        *(batch.positions, batch.slots, batch.parents, batch.trunk_ends, batch.page_tables),
        *partials,
        dim**-0.5 if scale is None else float(scale),
        min(window or _NO_WINDOW, _NO_WINDOW),
        SOFTCAP=softcap or None,
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        DIM=dim,
        DIM_BLOCK=dim_block,
        num_warps=4,
        num_stages=3 if 6 * tile_bytes <= hardware.shared_bytes(keys.device) else 1,
        enable_fp_fusion=False,
    )
    _merge_splits[rows, triton.cdiv(heads, 4)](
        *partials, sinks, batch.row_count, batch.positions, out, heads, dim, 4, dim_block, enable_fp_fusion=False
    )
