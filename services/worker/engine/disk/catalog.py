"""What a model's shelf holds, as blocks for KV events.

The shelf is listed rather than tracked, since other workers and `draftmesh cache clear` change it too.
"""

import os
import time
from collections import defaultdict

import xxhash

from draftmesh.services.worker.engine.disk.files import Label, part_name, read_label, scope_key
from draftmesh.services.worker.engine.disk.shelf import Shelf
from draftmesh.services.worker.engine.page_pool import Kind, PageKey
from draftmesh.shared.prefix_folder import PART_NAME

_DISK_BIT = 1 << 63  # The blocks in memory have serial numbers for hashes, which never have this bit.
_CLOCK_TICK_NS = 2 * 10**9  # Two changes this close together may leave a folder with the same time.
_REST_FACTOR = 200  # After a listing, the catalog rests this many times as long, so a large one takes 0.5% of a core.
_LONGEST_REST_S = 60.0


class Catalog:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._labels: dict[str, Label | None] = {}
        self._names: set[str] = set()
        self._listed_ns: int | None = None
        self._rests_until_s = 0.0

    def changed_blocks(self, *, at_once: bool = False) -> dict[int, PageKey] | None:
        """Returns all blocks, parents first, or None if nothing is known to have changed. It reads the disk."""
        if not at_once and time.monotonic() < self._rests_until_s:
            return None
        started_s = time.thread_time()
        try:
            changed_ns = self._shelf.path.stat().st_mtime_ns
            if changed_ns == self._listed_ns:
                return None
            self._listed_ns = changed_ns if abs(time.time_ns() - changed_ns) > _CLOCK_TICK_NS else None
            names = set(os.listdir(self._shelf.path))  # noqa: PTH208 - a path for each of 50,000 files is slow
        except OSError:
            names, self._listed_ns = set(), None
        if names == self._names:
            return None
        self._names = names
        self._labels = {
            name: self._labels.get(name) or read_label(self._shelf.path / name)
            for name in names
            if name.endswith(".page") and PART_NAME.fullmatch(name)
        }
        blocks = self._blocks()
        self._rests_until_s = time.monotonic() + min(_LONGEST_REST_S, _REST_FACTOR * (time.thread_time() - started_s))
        return blocks

    def _blocks(self) -> dict[int, PageKey]:
        """A block ends wherever a request could resume. Its hash depends on its start, which a new snapshot moves."""
        children = defaultdict(list)
        for label in filter(None, self._labels.values()):
            children[label.previous].append(label)
        scopes = {label.scope for label in self._labels.values() if label}
        # Each entry has a page, its depth, and the parent and the first depth of the block that it is in.
        stack: list[tuple[Label, int, int | str, int]] = [
            (label, 1, scope, 1) for scope in scopes for label in children.get(scope_key(scope), ())
        ]
        blocks: dict[int, PageKey] = {}
        keys: list[bytes] = []
        tokens: list[bytes] = []

        def exists(kind: Kind, depth: int) -> bool:
            return part_name(kind, depth, keys[depth - 1]) in self._names

        while stack:
            label, depth, before, start = stack.pop()
            keys[depth - 1 :], tokens[depth - 1 :] = [key := label.key], [label.tokens]
            if self._shelf.can_resume(depth, exists):
                block = xxhash.xxh3_64_intdigest(key + ascii(before).encode()) | _DISK_BIT
                blocks[block] = before, b"".join(tokens[start - 1 :])
                before, start = block, depth + 1
            stack += [(child, depth + 1, before, start) for child in children.get(key, ())]
        return blocks
