"""Applying requests' biases, penalties and grammar masks to their logits, with the arithmetic of the host's sampler."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from draftmesh.services.worker.runners.base import Edits

_BLOCK = 2048


def apply_edits(logits: Tensor, edits: dict[int, Edits], upload: Callable[[NDArray[Any]], Tensor]) -> None:
    """Edits `logits` in place. The key of each entry in `edits` is its sequence's first row."""
    size = logits.shape[1]
    mask_bytes = triton.cdiv(size, 8)
    jobs, tokens, values, masks, entries = [], [np.zeros(1, np.int32)], [np.zeros((1, 3), np.float32)], bytearray(1), 1
    for first_row, own in edits.items():
        (rows, varying, _), shared = own.varying_values.shape, len(own.shared_tokens)
        tokens += [own.shared_tokens.astype(np.int32), np.tile(own.varying_tokens.astype(np.int32), rows)]
        values += [own.shared_values, own.varying_values.reshape(-1, 3)]
        for row, mask in enumerate(own.masks or [None] * rows):
            jobs.append(
                (first_row + row, entries, shared, entries + shared + row * varying, varying, len(masks) * bool(mask))
            )
            masks += (mask or b"")[:mask_bytes]
        entries += shared + rows * varying
    arrays: tuple[NDArray[Any], ...]
    arrays = np.array(jobs, np.int32), np.concatenate(tokens), np.concatenate(values), np.frombuffer(masks, np.uint8)
    _edit[(len(jobs),)](logits, *map(upload, arrays), SIZE=size, BLOCK=_BLOCK, num_warps=8, enable_fp_fusion=False)


@triton.jit
def _adjust(row, tokens, values, first, count, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    for done in range(0, count, BLOCK):
        entries = first + done + tl.arange(0, BLOCK)
        token = tl.load(tokens + entries, entries < first + count, SIZE)
        inside = token < SIZE
        logit = tl.load(row + token, inside, 0.0) + tl.load(values + 3 * entries, inside, 0.0)
        repetition = tl.load(values + 3 * entries + 1, inside, 1.0)
        logit = tl.where(logit > 0, tl.div_rn(logit, repetition), logit * repetition)
        tl.store(row + token, logit - tl.load(values + 3 * entries + 2, inside, 0.0), inside)


@triton.jit
def _edit(logits, jobs, tokens, values, masks, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Edits one row.

    Its job holds the row's index, the start and count of its shared entries, the same for its own entries, and its
    mask's offset or 0.
    """
    job = jobs + 6 * tl.program_id(0)
    row, mask = logits + tl.load(job).to(tl.int64) * SIZE, tl.load(job + 5)
    _adjust(row, tokens, values, tl.load(job + 1), tl.load(job + 2), SIZE, BLOCK)
    _adjust(row, tokens, values, tl.load(job + 3), tl.load(job + 4), SIZE, BLOCK)
    if mask > 0:
        tl.debug_barrier()  # A ban must land after another thread's adjustment of the same token.
        for start in range(0, SIZE, BLOCK):
            token = start + tl.arange(0, BLOCK)
            bits = tl.load(masks + mask + token // 8, token < SIZE, 0).to(tl.int32)
            tl.store(row + token, -float("inf"), (token < SIZE) & ((bits >> (token % 8)) & 1 == 0))
