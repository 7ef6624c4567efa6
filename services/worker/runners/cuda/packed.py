"""Quantized matrices on the GPU: ggml's blocks as separate planes, and the device code that expands a tile of them.

A tile expands to the float32 values that ggml defines, and is then rounded as any other weight is.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_BYTES = {"Q8_0": 34, "Q4_0": 18, "Q4_K": 144, "Q6_K": 210}
FORMATS = tuple(_BLOCK_BYTES)
_ROW_STEP = 128  # Rows are padded to whole tiles, with scales of 0.


@dataclass(frozen=True)
class Planes:
    """A matrix as the kernels read it. Every plane is [output, some share of the inputs]."""

    format: str | None
    """The name of the ggml type, or None if `codes` are the values themselves."""
    inputs: int
    codes: Tensor  # Q8_0: int8. The others: the low 4 bits of two neighbours in a byte.
    high_bits: Tensor | None = None  # Q6_K: the top 2 bits of four neighbours in a byte
    factors: Tensor | None = None  # float16: for each 32 values, or in a K-quant for each 256
    scales: Tensor | None = None  # Q4_K: for each 32 values. Q6_K: signed, for each 16
    offset_factors: Tensor | None = None  # Q4_K: like `factors`, for `offsets`
    offsets: Tensor | None = None  # Q4_K: like `scales`, and subtracted

    @property
    def pointers(self) -> tuple[Tensor | None, ...]:
        return self.codes, self.high_bits, self.factors, self.scales, self.offset_factors, self.offsets

    @property
    def row_length(self) -> int:
        """The number of values in a row, padding included."""
        return triton.cdiv(self.inputs, _ROW_STEP) * _ROW_STEP if self.format else self.inputs


def pack(format: str, blocks: Tensor, inputs: int) -> Planes:
    """Separates ggml's blocks into planes. `blocks` is uint8 [output, the bytes of its blocks]."""
    block = blocks.view(len(blocks), -1, _BLOCK_BYTES[format])

    def halves(start: int) -> Tensor:
        return block[..., start : start + 2].contiguous().view(torch.float16)

    def nibbles(start: int, stop: int, run: int) -> Tensor:
        """ggml keeps `run` values in the low halves of as many bytes, and the next ones in the high halves."""
        runs = torch.unflatten(block[..., start:stop], -1, (-1, run))
        return torch.cat([runs & 15, runs >> 4], -1).flatten(1)

    if format == "Q8_0":
        planes = {"codes": block[..., 2:].view(torch.int8), "factors": halves(0)}
    elif format == "Q4_0":
        planes = {"codes": _in_bytes(nibbles(2, 18, 16), 4), "factors": halves(0)}
    elif format == "Q4_K":
        scales, offsets, rest = block[..., 4:8], block[..., 8:12], block[..., 12:16]
        planes = {
            "codes": _in_bytes(nibbles(16, 144, 32), 4),
            "factors": halves(0),
            "scales": torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], -1),
            "offset_factors": halves(2),
            "offsets": torch.cat([offsets & 63, rest >> 4 | offsets >> 6 << 4], -1),
        }
    else:
        tops = torch.unflatten(block[..., 128:192], -1, (2, 32))
        planes = {
            "codes": _in_bytes(nibbles(0, 128, 64), 4),
            "high_bits": _in_bytes(torch.cat([tops >> shift & 3 for shift in (0, 2, 4, 6)], -1).flatten(1), 2),
            "factors": halves(208),
            "scales": block[..., 192:208].view(torch.int8),
        }
    padding = -inputs % _ROW_STEP
    flat = {name: plane.flatten(1) for name, plane in planes.items()}
    padded = {name: torch.nn.functional.pad(p, (0, padding * p.shape[1] // inputs)) for name, p in flat.items()}
    return Planes(format, inputs, **{name: plane.contiguous() for name, plane in padded.items()})


def _in_bytes(values: Tensor, bits: int) -> Tensor:
    first, *others = torch.unflatten(values, 1, (-1, 8 // bits)).unbind(2)
    for place, other in enumerate(others, 1):
        first = first | other << bits * place
    return first


@triton.jit
def _plane(plane, rows, inside, length, start, WIDTH: tl.constexpr, EACH: tl.constexpr):
    """Loads a plane's part of a tile. One item of the plane covers `EACH` values."""
    first = start // EACH
    if WIDTH > EACH:
        first = tl.multiple_of(first, WIDTH // EACH)
    columns = first + tl.arange(0, (WIDTH + EACH - 1) // EACH)
    return tl.load(plane + rows[:, None] * (length // EACH) + columns[None, :], inside[:, None], 0)


@triton.jit
def expand_tile(planes, rows, inside, start, FORMAT: tl.constexpr, LENGTH: tl.constexpr, WIDTH: tl.constexpr):
    """Expands the values from `start` on to float32 [row, WIDTH]. `WIDTH` is 64 or 128, and divides `start`."""
    codes, high_bits, factors, scales, offset_factors, offsets = planes
    count: tl.constexpr = rows.shape[0]
    if FORMAT == "Q8_0":
        levels = _plane(codes, rows, inside, LENGTH, start, WIDTH, 1)
    else:
        pairs = _plane(codes, rows, inside, LENGTH, start, WIDTH, 2)
        levels = tl.interleave(pairs & 15, pairs >> 4)
    if FORMAT == "Q6_K":
        tops = _plane(high_bits, rows, inside, LENGTH, start, WIDTH, 4)
        tops = tl.interleave(tl.interleave(tops & 3, tops >> 4 & 3), tl.interleave(tops >> 2 & 3, tops >> 6))
        step = _plane(factors, rows, inside, LENGTH, start, WIDTH, 256).to(tl.float32)
        step *= _plane(scales, rows, inside, LENGTH, start, WIDTH, 16).to(tl.float32)
        values = step[:, :, None] * tl.reshape((levels | tops << 4).to(tl.float32) - 32, (count, WIDTH // 16, 16))
    else:
        groups = tl.reshape(levels.to(tl.float32), (count, WIDTH // 32, 32))
        if FORMAT == "Q4_K":
            step = _plane(factors, rows, inside, LENGTH, start, WIDTH, 256).to(tl.float32)
            step *= _plane(scales, rows, inside, LENGTH, start, WIDTH, 32).to(tl.float32)
            offset = _plane(offset_factors, rows, inside, LENGTH, start, WIDTH, 256).to(tl.float32)
            offset *= _plane(offsets, rows, inside, LENGTH, start, WIDTH, 32).to(tl.float32)
            values = step[:, :, None] * groups - offset[:, :, None]
        else:
            step = _plane(factors, rows, inside, LENGTH, start, WIDTH, 32).to(tl.float32)
            values = step[:, :, None] * (groups - 8 if FORMAT == "Q4_0" else groups)
    return tl.reshape(values, (count, WIDTH))


@triton.jit
def _gather_packed(
    codes,
    high_bits,
    factors,
    scales,
    offset_factors,
    offsets,
    indices,
    count,
    out,
    FORMAT: tl.constexpr,
    LENGTH: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH
    if row < tl.load(count):
        rows = tl.load(indices + row + tl.arange(0, 1)).to(tl.int64)
        planes = codes, high_bits, factors, scales, offset_factors, offsets
        columns = start + tl.arange(0, WIDTH)[None, :]
        values = expand_tile(planes, rows, rows >= 0, start, FORMAT, LENGTH, WIDTH)
        tl.store(out + row * INPUTS + columns, values, columns < INPUTS)


def gather(table: Planes, indices: Tensor, count: Tensor, out: Tensor) -> None:
    """out[:count] = table[indices[:count]]"""
    _gather_packed[len(out), table.row_length // _ROW_STEP](
        *table.pointers,
        indices,
        count,
        out,
        table.format,
        table.row_length,
        table.inputs,
        _ROW_STEP,
        enable_fp_fusion=False,
    )
