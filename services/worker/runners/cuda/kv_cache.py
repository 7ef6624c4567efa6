"""Kernels that write the KV cache. A layer's keys, like its values, are [slot, KV head, dim]."""

import triton
import triton.language as tl
from torch import Tensor

from draftmesh.services.worker.runners.cuda.layout import DeviceBatch


@triton.jit
def _rotate(source, target, norm, epsilon, cos, sin, HEADS: tl.constexpr, BLOCK: tl.constexpr, DIM: tl.constexpr):
    heads, dims = tl.arange(0, BLOCK)[:, None], tl.arange(0, cos.shape[1])[None, :]
    offsets, inside = heads * DIM + dims, (heads < HEADS) & (dims < DIM // 2)
    low, high = tl.load(source + offsets, inside, 0.0), tl.load(source + offsets + DIM // 2, inside, 0.0)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + epsilon)[:, None]
        low *= factor * tl.load(norm + dims, dims < DIM // 2, 0.0)
        high *= factor * tl.load(norm + dims + DIM // 2, dims < DIM // 2, 0.0)
    tl.store(target + offsets, low * cos - high * sin, inside)
    tl.store(target + offsets + DIM // 2, high * cos + low * sin, inside)


@triton.jit
def _rotate_and_store(
    qkv,
    rotations,
    query_norm,
    key_norm,
    epsilon,
    count,
    positions,
    slots,
    queries,
    keys,
    values,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    KV_HEADS_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(count):
        dims = tl.arange(0, DIM_BLOCK // 2)[None, :]
        angles = rotations + tl.load(positions + row).to(tl.int64) * DIM + dims
        cos, sin = tl.load(angles, dims < DIM // 2, 0.0), tl.load(angles + DIM // 2, dims < DIM // 2, 0.0)
        source = qkv + row * (HEADS + 2 * KV_HEADS) * DIM
        stored = tl.load(slots + row).to(tl.int64) * KV_HEADS * DIM
        columns = tl.arange(0, KV_HEADS_BLOCK * DIM_BLOCK)
        value = tl.load(source + (HEADS + KV_HEADS) * DIM + columns, columns < KV_HEADS * DIM)
        _rotate(source, queries + row * HEADS * DIM, query_norm, epsilon, cos, sin, HEADS, HEADS_BLOCK, DIM)
        _rotate(source + HEADS * DIM, keys + stored, key_norm, epsilon, cos, sin, KV_HEADS, KV_HEADS_BLOCK, DIM)
        tl.store(values + stored + columns, value, columns < KV_HEADS * DIM)


def rotate_and_store(
    qkv: Tensor,
    rotations: Tensor,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    epsilon: float,
    batch: DeviceBatch,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
) -> None:
    """Norms and rotates each head of `qkv`. Writes `queries`, [row, head, dim], and the rows' slots in the cache."""
    rows, heads, dim = queries.shape
    sizes = heads, keys.shape[1], dim
    _rotate_and_store[(rows,)](
        *(qkv, rotations, query_norm, key_norm, epsilon),
        *(batch.row_count, batch.positions, batch.slots),
        *(queries, keys, values),
        *sizes,
        *map(triton.next_power_of_2, sizes),
        num_warps=8,
    )


@triton.jit
def _move(cache, plane_stride, count, moves, WIDTH: tl.constexpr, MOVES: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    plane = cache + tl.program_id(0).to(tl.int64) * plane_stride + columns
    move_count = tl.load(count)
    for first in range(0, move_count, MOVES):
        index = first + tl.arange(0, MOVES)[:, None]
        sources = tl.load(moves + 2 * index, index < move_count, 0).to(tl.int64)
        targets = tl.load(moves + 2 * index + 1, index < move_count, 0).to(tl.int64)
        inside = (index < move_count) & (columns < WIDTH)
        held = tl.load(plane + sources * WIDTH, inside)
        tl.debug_barrier()  # One thread's target may be another's source.
        tl.store(plane + targets * WIDTH, held, inside)


def move(cache: Tensor, batch: DeviceBatch) -> None:
    """Applies the batch's moves to each plane of [plane, slot, KV head, dim].

    A move may overwrite an earlier one's source, so one program does them all, for its columns. No move reads an
    earlier one's target.
    """
    width, columns = cache.stride(1), 256
    _move[len(cache), triton.cdiv(width, columns)](
        cache, cache.stride(0), batch.move_count, batch.moves, width, 16, columns, num_stages=1
    )
