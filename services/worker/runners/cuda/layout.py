"""A batch as the kernels read it: one flat int32 array, whose sections never move."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from draftmesh.services.worker.runners.batch import Batch, pages_for

# Attention cuts a sequence's keys into tiles by position, and deals the tiles out to the splits in turn. Changing
# either number changes the bits.
TILE_KEYS = 64
SPLITS = 8
TILE_QUERIES = 64  # This many (row, query head) pairs share one pass over a KV head.


@dataclass(frozen=True, kw_only=True)
class DeviceBatch:
    """Views of the array on the device. Kernels read their counts from it, and touch no row past them."""

    row_count: Tensor  # [1]
    output_count: Tensor  # [1]
    move_count: Tensor  # [1]
    job_count: Tensor  # [1]
    tokens: Tensor  # [row]
    positions: Tensor  # [row]
    slots: Tensor  # [row]
    parents: Tensor  # [row]
    trunk_ends: Tensor  # [row]: the position after its sequence's trunk
    page_tables: Tensor  # [row]: where its sequence's pages start in `lists`
    output_rows: Tensor  # [output]
    moves: Tensor  # [move, (from, to)]
    lists: Tensor  # attention's jobs, [job, (first row, rows, split, gathered)], and then the pages


class Layout:
    """Packs batches within the given limits. `group` is the number of query heads for each KV head."""

    def __init__(self, *, max_rows: int, max_sequences: int, max_model_len: int, group: int) -> None:
        self._job_rows = TILE_QUERIES // group
        # Drafted nodes are stored past their positions, so a sequence's pages may reach beyond the model's length.
        pages = min(max_sequences, max_rows) * pages_for(max_model_len + max_rows)
        per_row = "tokens", "positions", "slots", "parents", "trunk_ends", "page_tables", "output_rows"
        sizes = dict.fromkeys(("row_count", "output_count", "move_count", "job_count"), 1)
        sizes |= dict.fromkeys(per_row, max_rows) | {"moves": 2 * max_rows, "lists": 8 * SPLITS * max_rows + pages}
        self._sections: dict[str, slice] = {}
        self.size = 0
        for name, size in sizes.items():
            self._sections[name] = slice(self.size, self.size + size)
            self.size += -(-size // 4) * 4  # Triton compiles anew for a pointer that is not aligned to 16 bytes.

    def view(self, flat: Tensor) -> DeviceBatch:
        """Divides `flat`, int32 [size], into its sections. An array of zeros is the empty batch."""
        return DeviceBatch(**{name: flat[section] for name, section in self._sections.items()})

    def fill(self, batch: Batch, flat: NDArray[np.int32]) -> int:
        """Writes the batch to `flat`, [size] on the host, and says how many leading items the device needs."""
        starts, positions, parents = np.asarray(batch.starts), np.asarray(batch.positions), np.asarray(batch.parents)
        firsts = starts[:-1]
        sequences = np.repeat(np.arange(len(firsts)), starts[1:] - firsts)  # [row]
        trunk_ends = (positions[firsts] + np.add.reduceat(parents < 0, firsts))[sequences]
        jobs = self._jobs(positions, trunk_ends, np.arange(len(positions)) - firsts[sequences])
        lists = np.concatenate([jobs.ravel(), batch.pages])
        for name, values in {
            "row_count": [len(positions)],
            "output_count": [len(batch.output_rows)],
            "move_count": [len(batch.moves) // 2],
            "job_count": [len(jobs)],
            "tokens": batch.tokens,
            "positions": positions,
            "slots": batch.slots,
            "parents": parents,
            "trunk_ends": trunk_ends,
            "page_tables": jobs.size + sequences * batch.pages_stride,
            "output_rows": batch.output_rows,
            "moves": batch.moves,
            "lists": lists,
        }.items():
            flat[self._sections[name]][: len(values)] = values  # numpy raises if the section is too short.
        return int(self._sections["lists"].start) + len(lists)

    def _jobs(
        self, positions: NDArray[np.int32], trunk_ends: NDArray[np.int64], offsets: NDArray[np.int64]
    ) -> NDArray[np.int32]:
        """Lists attention's jobs.

        Neighbouring rows of a sequence share one job for each split. A draft node has a job of its own for each split
        that holds its ancestors.
        """
        splits, tiles = np.arange(SPLITS), positions // TILE_KEYS
        firsts = np.flatnonzero(offsets % self._job_rows == 0)
        blocks, shared_splits = np.nonzero(splits <= np.maximum.reduceat(tiles, firsts)[:, None])
        nodes = np.flatnonzero(positions >= trunk_ends)
        draft_tiles = trunk_ends[nodes, None] // TILE_KEYS
        owners, own_splits = np.nonzero((splits - draft_tiles) % SPLITS <= tiles[nodes, None] - draft_tiles)

        jobs = np.ones((len(blocks) + len(owners), 4), np.int32)
        shared, gathered = jobs[: len(blocks)].T, jobs[len(blocks) :].T
        sizes = np.append(firsts[1:], len(positions)) - firsts
        shared[0], shared[1], shared[2], shared[3] = firsts[blocks], sizes[blocks], shared_splits, 0
        gathered[0], gathered[2] = nodes[owners], own_splits
        return jobs
