"""Kernels that run one program for each row, so that no row can affect another."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _gather(table, indices, count, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(count):
        columns = tl.arange(0, BLOCK)
        values = tl.load(table + tl.load(indices + row).to(tl.int64) * WIDTH + columns, columns < WIDTH)
        tl.store(out + row * WIDTH + columns, values, columns < WIDTH)


def gather(table: Tensor, indices: Tensor, count: Tensor, out: Tensor) -> None:
    """out[:count] = table[indices[:count]]"""
    rows, width = out.shape
    _gather[(rows,)](table, indices, count, out, width, triton.next_power_of_2(width), num_warps=8)


@triton.jit
def _add_and_norm(
    residual,
    addends,
    part_stride,
    scale,
    epsilon,
    count,
    out,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(count):
        columns = tl.arange(0, BLOCK)
        offsets, inside = row * WIDTH + columns, columns < WIDTH
        x, scales = tl.load(residual + offsets, inside, 0.0), tl.load(scale + columns, inside, 0.0)
        if PARTS > 0:
            parts = addends + offsets
            for _ in tl.static_range(PARTS):
                x += tl.load(parts, inside, 0.0)
                parts += part_stride
            tl.debug_barrier()  # Several warps may hold one column of a narrow row, and all must read it first.
            tl.store(residual + offsets, x, inside)
        tl.store(out + offsets, x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * scales, inside)


def add_and_norm(
    residual: Tensor, addends: Tensor | None, scale: Tensor, epsilon: float, count: Tensor, out: Tensor
) -> None:
    """Adds `addends`, [part, row, width], to `residual` in order, and writes its RMS norm to `out`."""
    rows, width = out.shape
    parts, stride = (0, 0) if addends is None else (len(addends), addends.stride(0))
    block = triton.next_power_of_2(width)
    _add_and_norm[(rows,)](residual, addends, stride, scale, epsilon, count, out, parts, width, block, num_warps=8)
