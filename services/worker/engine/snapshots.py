"""State snapshots: the places from which a model with recurrent or sliding layers can resume.

Snapshots are taken:

- 8, 256, 1,024, 4,096, 16,384 and 65,536 tokens before the end of a prompt;
- where a prompt leaves a cached one, such as after a shared system prompt;
- near the end of the output, within 64 tokens for a state and 16 for a window.

KV events announce the tokens between two snapshots as one block, which a prompt matches whole or not at all.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from draftmesh.services.worker.engine.page_pool import Change, PageKey


class Slots:
    """A pool of numbered states or pages.

    A slot that a running sequence uses stays allocated. A slot that only snapshots keep is evicted when the pool runs
    out.
    """

    def __init__(self, total: int, evict: Callable[[], None]) -> None:
        self.available = total
        """The number of slots that are free or can be freed by eviction."""
        self._evict = evict
        # The free list is a stack, so that memory which is already committed is reused first.
        self._free = list(reversed(range(total)))
        self._users = [0] * total
        self._keepers = [0] * total

    def take(self) -> int:
        while not self._free:
            self._evict()
        self.use(slot := self._free.pop())
        return slot

    def use(self, slot: int) -> None:
        self.available -= not self._users[slot]
        self._users[slot] += 1

    def leave(self, slot: int) -> None:
        self._users[slot] -= 1
        self.available += not self._users[slot]
        self._free_if_unheld(slot)

    def keep(self, slot: int) -> None:
        self._keepers[slot] += 1

    def forget(self, slot: int) -> None:
        self._keepers[slot] -= 1
        self._free_if_unheld(slot)

    def _free_if_unheld(self, slot: int) -> None:
        if not self._users[slot] and not self._keepers[slot]:
            self._free.append(slot)


@dataclass(eq=False, kw_only=True)
class StateSnapshot:
    serial: int
    """The serial number of the cached page at whose end the snapshot was taken."""
    depth: int
    """The number of pages up to there."""
    key: PageKey
    """The previous snapshot's serial number (or the scope, for the first snapshot), and the tokens since then."""
    state: int | None
    window_pages: list[int]
    children: set[int] = field(default_factory=set)


class StateSnapshots:
    """All snapshots, least recently used first. KV events announce each snapshot as one block."""

    def __init__(self, states: int, window_pages: int, note: Callable[[Change], None]) -> None:
        self.states, self.window_pages = Slots(states, self._evict), Slots(window_pages, self._evict)
        self._note = note
        self._by_serial: OrderedDict[int, StateSnapshot] = OrderedDict()

    def __contains__(self, serial: int) -> bool:
        return serial in self._by_serial

    def get(self, serial: int | None) -> StateSnapshot | None:
        return None if serial is None else self._by_serial.get(serial)

    def use(self, serial: int) -> StateSnapshot:
        self._by_serial.move_to_end(serial)
        return self._by_serial[serial]

    def add(self, snapshot: StateSnapshot) -> None:
        self._by_serial[snapshot.serial] = snapshot
        if snapshot.state is not None:
            self.states.keep(snapshot.state)
        for page in snapshot.window_pages:
            self.window_pages.keep(page)
        self._announce(snapshot)

    def remove(self, serial: int) -> None:
        if not (snapshot := self._by_serial.pop(serial, None)):
            return
        if snapshot.state is not None:
            self.states.forget(snapshot.state)
        for page in snapshot.window_pages:
            self.window_pages.forget(page)
        before, tokens = snapshot.key
        if isinstance(before, int):
            self._by_serial[before].children.remove(serial)
        self._note(serial)
        # Each child's block now starts with the removed snapshot's tokens.
        for child in map(self._by_serial.__getitem__, snapshot.children):
            self._note(child.serial)
            child.key = before, tokens + child.key[1]
            self._announce(child)

    def clear(self) -> None:
        # Children have higher serial numbers, so they are removed first.
        for serial in sorted(self._by_serial, reverse=True):
            self.remove(serial)

    def _announce(self, snapshot: StateSnapshot) -> None:
        if isinstance(before := snapshot.key[0], int):
            self._by_serial[before].children.add(snapshot.serial)
        self._note((snapshot.serial, snapshot.key))

    def _evict(self) -> None:
        self.remove(next(iter(self._by_serial)))
