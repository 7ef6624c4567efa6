"""Memory for the activations that the CPU kernels read and write."""

import numpy as np

from draftmesh.cython_ext.cpu.program import COLUMNS, Rows
from draftmesh.services.worker.runners.cpu.weights import Arena


def new_rows(arena: Arena, rows: int, width: int, *, plain: bool, outputs_only: bool = False) -> Rows:
    """Returns a buffer that is laid out as `dm_rows` describes: in `plain` rows, or block by block.

    A spare block or row keeps the strides off powers of two, which would collide in the processor's caches.
    """
    blocks = -(-width // COLUMNS)
    if plain:
        return Rows(arena.zeros((rows, blocks + 1, COLUMNS), np.float32), width, outputs_only)
    return Rows(arena.zeros((blocks, rows | 1, COLUMNS), np.float32).swapaxes(0, 1), width, outputs_only)
