"""The limit of a worker's queue, which neither background work nor one tenant can use up for the others."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from draftmesh.errors import DraftmeshError
from draftmesh.shared.priority import is_background

_OVERFLOW = 1.5


class QueueLimit:
    """Any request is taken up to `limit`.

    Past it, background work is refused. Other requests are taken, up to half as much again, from tenants that hold less
    than an even share. That spares throwing out a request whose client has had its 200.
    """

    def __init__(self, limit: int) -> None:
        self.total = self.background = 0
        self._limit = limit
        self._foreground: Counter[str] = Counter()

    @contextmanager
    def holding(self, tenant: str, priority: int, size: int = 1) -> Iterator[None]:
        """Counts a request of `size` during the block, or refuses it."""
        if self.total + size > self._limit and not self._may_overflow(tenant, priority, size):
            raise DraftmeshError("The worker's queue is full.", status=429)
        self._add(tenant, priority, size)
        try:
            yield
        finally:
            self._add(tenant, priority, -size)

    def _may_overflow(self, tenant: str, priority: int, size: int) -> bool:
        share = self._limit / max(2, len(self._foreground) + (tenant not in self._foreground))
        has_room = self.total < _OVERFLOW * self._limit
        return has_room and not is_background(priority) and self._foreground[tenant] < share

    def _add(self, tenant: str, priority: int, size: int) -> None:
        self.total += size
        if is_background(priority):
            self.background += size
            return
        self._foreground[tenant] += size
        if not self._foreground[tenant]:
            del self._foreground[tenant]
