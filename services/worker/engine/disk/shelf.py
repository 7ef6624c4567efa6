"""One model's share of the disk cache: where its files are, and the memory that they mirror."""

import os
import sys
from collections.abc import Callable
from importlib.metadata import version

import numpy as np

from draftmesh.services.worker.engine.disk.files import Bytes, Chain
from draftmesh.services.worker.engine.page_pool import Kind, Part
from draftmesh.services.worker.runners.base import CacheMemory, Runner
from draftmesh.services.worker.runners.batch import PAGE_SIZE
from draftmesh.shared.memory import GIB
from draftmesh.shared.prefix_folder import PrefixFolder


class Shelf:
    def __init__(
        self, folder: PrefixFolder, cap_gb: float, model_name: str, weights_id: str, runner: Runner, memory: CacheMemory
    ) -> None:
        # A release may change a model's arithmetic outside the kernels, and numpy computes the RoPE tables.
        software = version("draftmesh"), np.__version__, sys.byteorder
        self.path = folder.shelf(model_name, ascii((weights_id, runner.fingerprint, memory.layout, software)))
        self.folder, self.cap_bytes, self.model_name = folder, int(cap_gb * GIB), model_name
        self._capacity = runner.capacity
        self._arrays: dict[Kind, Bytes] = {"page": memory.pages, "window": memory.window_pages, "state": memory.states}

    def memory_of(self, part: Part) -> Bytes:
        return np.empty(0, np.uint8) if part.slot is None else self._arrays[part.kind][part.slot]

    def first_pages(self, count: int) -> Bytes:
        """Returns the memory of the pages that a new pool hands out first."""
        return self._arrays["page"][:count]

    def size_bytes(self, first: int, depth: int) -> int:
        """Returns how much has to be read to resume at `depth`, if memory has the `first` pages."""
        counts: dict[Kind, int] = {"page": max(0, depth - first), "window": len(self._window(depth)), "state": 1}
        return sum(count * self._arrays[kind].shape[1] for kind, count in counts.items())

    def stops(self, chain: Chain) -> list[int]:
        """Returns the depths at which the files let a request resume, in rising order."""
        folder = str(self.path)

        def exists(kind: Kind, depth: int) -> bool:
            return os.access(f"{folder}/{chain.name(kind, depth)}", os.R_OK)

        depths = range(1, next((depth for depth in range(len(chain)) if not exists("page", depth + 1)), len(chain)) + 1)
        return [depth for depth in depths if self.can_resume(depth, exists)]

    def can_resume(self, depth: int, exists: Callable[[Kind, int], bool]) -> bool:
        """Whether the files have what is needed at `depth` beside the pages."""
        if not (self._capacity.states or self._capacity.window):
            return True
        return exists("state", depth) and all(exists("window", each) for each in self._window(depth))

    def _window(self, depth: int) -> range:
        if not self._capacity.window:
            return range(0)
        return range(self._capacity.first_visible(depth * PAGE_SIZE) + 1, depth + 1)
