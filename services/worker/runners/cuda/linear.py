"""Matrix products in which a row's result depends on no other row, nor on how many there are.

An output is one chain of tensor-core steps along k, 16 products at a time, whatever the size of the tiles. The weights
are the left operand, so that one row and thousands take the same kind of instruction: Hopper's needs 64 rows on its
left, but only 8 columns on its right.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from draftmesh.services.worker.runners.cuda import hardware
from draftmesh.services.worker.runners.cuda.packed import Planes, expand_tile


class _Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


# Each key is the most rows that its tiling serves. Few rows are memory-bound, so they take narrow tiles, which give
# more programs, and long pipelines. Many rows are compute-bound.
_TILINGS = {
    16: _Tiling(16, 64, 128, 4, 5),
    64: _Tiling(64, 64, 64, 4, 7),
    512: _Tiling(128, 64, 64, 4, 4),
}
_LARGE = _Tiling(256, 128, 64, 8, 3)
_LARGE_PACKED = _Tiling(128, 128, 64, 8, 4)  # Expanding a tile takes registers too.
_PART_STEP = 128  # This must be a multiple of every tiling's `inputs`.


def parts_for(outputs: int) -> int:
    """Returns the number of parts to cut k into, so that even a narrow matrix keeps all of a GPU's cores busy."""
    return max(1, min(4, 128 * 64 // outputs))


@triton.jit(do_not_specialize=["row_tiles"])
def _linear(
    x,
    codes,
    high_bits,
    factors,
    scales,
    offset_factors,
    offsets,
    bias,
    count,
    out,
    inputs,
    width,
    row_stride,
    part_inputs,
    part_stride,
    row_tiles,
    FORMAT: tl.constexpr,
    LENGTH: tl.constexpr,
    GATED: tl.constexpr,
    RAGGED: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
):
    # Neighbouring programs share their weights, so those are read from memory once.
    first_row = tl.program_id(0) % row_tiles * ROWS
    tile, part = tl.program_id(0) // row_tiles, tl.program_id(1)
    row_count = tl.load(count)
    if first_row >= row_count:
        return
    outputs = 2 * width if GATED else width
    rows = first_row + tl.arange(0, ROWS)
    columns = tile * OUTPUTS + tl.arange(0, OUTPUTS)
    start = part * part_inputs
    k = start + tl.arange(0, INPUTS)
    weights = codes + columns.to(tl.int64)[:, None] * inputs + k[None, :]
    xs = x + rows.to(tl.int64)[None, :] * inputs + k[:, None]

    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for done in range(0, tl.minimum(part_inputs, inputs - start), INPUTS):
        weight_mask, x_mask = (columns < outputs)[:, None], (rows < row_count)[None, :]
        if RAGGED:
            weight_mask &= (k + done < inputs)[None, :]
            x_mask &= (k + done < inputs)[:, None]
        if FORMAT is None:
            left = tl.load(weights, weight_mask, 0.0)
        else:
            planes = codes, high_bits, factors, scales, offset_factors, offsets
            left = expand_tile(planes, columns.to(tl.int64), columns < outputs, start + done, FORMAT, LENGTH, INPUTS)
        total = tl.dot(left.to(x.dtype.element_ty), tl.load(xs, x_mask, 0.0), total)
        weights += INPUTS
        xs += INPUTS

    result = tl.trans(total)
    if bias is not None:
        result += tl.load(bias + columns, (columns < outputs) & (part == 0), 0.0)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(result, (ROWS, OUTPUTS // 2, 2)))
        result = gate / (1 + tl.exp(-gate)) * up
        columns = tile * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)
    targets = out + part.to(tl.int64) * part_stride + rows.to(tl.int64)[:, None] * row_stride + columns[None, :]
    tl.store(targets, result, (rows < row_count)[:, None] & (columns < width)[None, :])


def linear(x: Tensor, weight: Planes, bias: Tensor | None, count: Tensor, out: Tensor, *, gated: bool = False) -> None:
    """Writes `x @ weight.T + bias` for the first `count` rows, as parts to be summed: `out` is [part, row, output].

    With `gated`, the weight's rows are gate and up in turn, and the one part is silu(gate) * up.
    """
    (parts, rows, width), inputs = out.shape, weight.inputs
    tiling = next(
        (tiling for most, tiling in _TILINGS.items() if rows <= most), _LARGE_PACKED if weight.format else _LARGE
    )
    stage_bytes = (tiling.rows + tiling.outputs) * tiling.inputs * x.itemsize
    row_tiles = triton.cdiv(rows, tiling.rows)
    _linear[row_tiles * triton.cdiv(len(weight.codes), tiling.outputs), parts](
        x,
        *weight.pointers,
        bias,
        count,
        out,
        inputs,
        width,
        out.stride(1),
        triton.cdiv(inputs, parts * _PART_STEP) * _PART_STEP,
        out.stride(0),
        row_tiles,
        FORMAT=weight.format,
        LENGTH=weight.row_length if weight.format else 0,
        GATED=gated,
        RAGGED=inputs % tiling.inputs != 0,
        ROWS=tiling.rows,
        OUTPUTS=tiling.outputs,
        INPUTS=tiling.inputs,
        num_warps=tiling.warps,
        num_stages=min(tiling.stages, hardware.shared_bytes(x.device) // stage_bytes),
        enable_fp_fusion=False,
    )
