"""The tables that attention reads by position."""

import numpy as np

from draftmesh.services.worker.models.rope import identity_table, rope_table
from draftmesh.services.worker.runners.batch import Floats
from draftmesh.services.worker.runners.cpu.weights import Arena
from draftmesh.services.worker.weights.base import WeightFiles
from draftmesh.shared.model_files.architecture.rope import Rope
from draftmesh.shared.model_files.architecture.specs import AttentionSpec

_BLOCK = 1024


class Rotations:
    """A RoPE table that is filled as contexts grow, since a long-context model's whole table takes hundreds of MB."""

    def __init__(self, rope: Rope | None, head_dim: int, length: int, weight_files: WeightFiles | None) -> None:
        self._rope, self._length, self._filled = rope, length, 0
        self._divisors = None
        if rope and weight_files:
            self._divisors = weight_files.rope_divisors(rope.rotated(head_dim) // 2, long=rope.is_long(length))
        self.table: Floats = Arena().zeros((length, head_dim), np.float32)

    def fill_to(self, length: int) -> None:
        while self._filled < min(length, self._length):
            rows = self.table[self._filled : self._filled + _BLOCK]
            positions, head_dim = range(self._filled, self._filled + len(rows)), rows.shape[1]
            rope = self._rope
            rows[:] = (
                rope_table(rope, head_dim, positions, self._length, self._divisors)
                if rope
                else identity_table(head_dim, 1)
            )
            self._filled = positions.stop


def query_scales(spec: AttentionSpec, length: int) -> Floats:
    """Returns the factor of the attention scores for a query at each position."""
    scale = 1 / np.sqrt(np.float32(spec.head_dim)) if spec.scale is None else spec.scale
    steps = np.arange(length) // (spec.rope.original_max_position_embeddings if spec.rope else length)
    scales: Floats = (scale * (1 + spec.temperature_beta * np.log1p(steps))).astype(np.float32)
    return scales
