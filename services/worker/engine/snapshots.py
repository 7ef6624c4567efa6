"""The places from which a model with recurrent or sliding layers can resume, and the memory that they hold.

They are taken:

- 8, 256, 1,024, 4,096, 16,384 and 65,536 tokens before the end of a prompt;
- where a prompt leaves a cached one, such as after a shared system prompt;
- near the end of the output, within 64 tokens for a state and 16 for a window.

KV events announce the tokens between two of them as one block, which a prompt matches whole or not at all.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from draftmesh.services.worker.engine.page_pool import Change, PageKey


class Slots:
    """Numbered states or pages. Running sequences use them; snapshots keep them only until they are needed."""

    def __init__(self, total: int, evict: Callable[[], None]) -> None:
        self.available = total
        """How many are free or can be freed."""
        self._evict = evict
        self._free = list(reversed(range(total)))  # A stack, so that memory already touched is used again first.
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
    """That of the cached page at whose end it stands."""
    key: PageKey
    """The snapshot before it (the scope, for a first one), and the tokens since then."""
    state: int | None
    window_pages: list[int]
    children: set[int] = field(default_factory=set)


class StateSnapshots:
    """Least recently used first. Each is announced as one block, which a prompt matches whole or not at all."""

    def __init__(self, states: int, window_pages: int, note: Callable[[Change], None]) -> None:
        self.states, self.window_pages = Slots(states, self._evict), Slots(window_pages, self._evict)
        self._note = note
        self._by_serial: OrderedDict[int, StateSnapshot] = OrderedDict()

    def __contains__(self, serial: int) -> bool:
        return serial in self._by_serial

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
        for child in map(self._by_serial.__getitem__, snapshot.children):  # Their blocks take its tokens over.
            self._note(child.serial)
            child.key = before, tokens + child.key[1]
            self._announce(child)

    def clear(self) -> None:
        for serial in sorted(self._by_serial, reverse=True):  # Children first.
            self.remove(serial)

    def _announce(self, snapshot: StateSnapshot) -> None:
        if isinstance(before := snapshot.key[0], int):
            self._by_serial[before].children.add(snapshot.serial)
        self._note((snapshot.serial, snapshot.key))

    def _evict(self) -> None:
        self.remove(next(iter(self._by_serial)))
