"""Counting one choice's drafted and accepted tokens."""

from collections import Counter, defaultdict
from collections.abc import Callable

from msgspec import Struct

from draftmesh.cython_ext.draft.source_names import PREDICTED, SOURCES
from draftmesh.shared.wire import UNDRAFTED


class Outcome(Struct, frozen=True):
    """Draft nodes that became output, and those that did not."""

    accepted: int
    rejected: int


class DraftStats:
    def __init__(self) -> None:
        self.drafted: Counter[int] = Counter()
        """The nodes that were verified, by the number that their source has on the wire."""
        self.accepted: Counter[int] = Counter()
        """The nodes that became output, by the same numbers."""
        self.by_corpus: Counter[str] = Counter()
        """The accepted nodes of the source `corpus`, by the corpus's name."""
        self.saved_s: defaultdict[str, float] = defaultdict(float)
        """The worker's estimate of the seconds that each source saved it."""
        self.histogram: list[int] = []
        """Entry j counts the steps that had a draft and kept j tokens of it."""
        self._predicted: Outcome | None = None

    def by_source(self) -> dict[str, Outcome]:
        return {name: self._outcome(lambda s, n=number: s & ~PREDICTED == n) for number, name in enumerate(SOURCES)}

    def predicted(self) -> Outcome:
        """The outcome of the prediction's nodes.

        It is cached, since continuous usage reads it for every choice at every step.
        """
        if self._predicted is None:
            self._predicted = self._outcome(lambda source: bool(source & PREDICTED))
        return self._predicted

    def _outcome(self, counts: Callable[..., bool]) -> Outcome:
        drafted, accepted = (sum(n for s, n in tally.items() if counts(s)) for tally in (self.drafted, self.accepted))
        return Outcome(accepted, drafted - accepted)

    def add(self, drafted: list[int], kept_sources: list[int]) -> None:
        accepted = [source for source in kept_sources if source != UNDRAFTED]
        self._predicted = None
        self.drafted.update(drafted)
        self.accepted.update(accepted)
        self.histogram += [0] * (len(accepted) + 1 - len(self.histogram))
        self.histogram[len(accepted)] += 1
