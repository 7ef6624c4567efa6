"""Who gets the next slot of the batch, and who gives one up."""

from collections import Counter
from collections.abc import Iterable

from draftmesh.services.worker.sequence import Sequence


class Slots:
    """A view of the running sequences, oldest first.

    Background work gets only the slots that nobody else wants. Otherwise tenants share them evenly. Within a tenant,
    priority decides, and requests of one priority share evenly.
    """

    def __init__(self, running: list[Sequence]) -> None:
        self._running = running
        self._tenants = Counter((each.is_background, each.request.tenant) for each in running)
        self._groups = Counter(each.group for each in running)

    def next_of(self, candidates: list[Sequence]) -> Sequence:
        """Returns the one to admit next. Among equals, that is the first."""
        best = best_priorities(candidates)
        return min(
            (each for each in candidates if each.priority == best[each.request.tenant]),
            key=lambda each: (each.is_background, self._held_by_tenant(each), self._groups[each.group]),
        )

    def victim_for(self, newcomer: Sequence) -> Sequence | None:
        """Returns the sequence to preempt for `newcomer`, if any.

        In this order, it is background work if the newcomer is not, or of a tenant that holds at least two slots more,
        or of a lower priority in the same tenant, or of a request there that holds at least two slots more.
        """
        others = [each for each in reversed(self._running) if len(each.tokens) >= each.protected_until]
        if not newcomer.is_background and (background := [each for each in others if each.is_background]):
            return self._least_of_tenant(background, max(background, key=self._held_by_tenant))
        if not (peers := [each for each in others if each.is_background == newcomer.is_background]):
            return None
        if self._held_by_tenant(richest := max(peers, key=self._held_by_tenant)) >= self._held_by_tenant(newcomer) + 2:
            return self._least_of_tenant(peers, richest)
        victim = self._least_of_tenant(peers, newcomer)
        bar = newcomer.priority, self._groups[newcomer.group] + 2
        return victim if victim and (victim.priority, self._groups[victim.group]) >= bar else None

    def _held_by_tenant(self, sequence: Sequence) -> int:
        return self._tenants[sequence.is_background, sequence.request.tenant]

    def _least_of_tenant(self, newest_first: list[Sequence], member: Sequence) -> Sequence | None:
        theirs = (each for each in newest_first if each.request.tenant == member.request.tenant)
        return max(theirs, key=lambda each: (each.priority, self._groups[each.group]), default=None)


def first_to_lose_pages(running: list[Sequence]) -> Sequence:
    """The newest sequence has the least to recompute. Background work and its tenant's lower priorities go first."""
    pool = [each for each in running if each.is_background] or running
    theirs = (each for each in reversed(pool) if each.request.tenant == pool[-1].request.tenant)
    return max(theirs, key=lambda each: each.priority)


def best_priorities(sequences: Iterable[Sequence]) -> dict[str, int]:
    """Maps each tenant to the priority that it serves first."""
    best: dict[str, int] = {}
    for each in sequences:
        best[each.request.tenant] = min(each.priority, best.get(each.request.tenant, each.priority))
    return best
