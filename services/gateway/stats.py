"""Each tenant's totals since the start."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product

import msgspec

from draftmesh.shared.store.base import OPERATOR
from draftmesh.shared.tally import ADMIN, Stats, Tally, TenantTotals, Totals

_Selection = tuple[str | None, str | None]
"""A tenant and a model. None stands for all."""


class _BusyClock:
    """The time in which any request was open. It advances when one ends, since that is when its tokens are counted."""

    def __init__(self) -> None:
        self.seconds = self._counted_until_s = 0.0
        self._open = 0

    def start(self, now_s: float) -> None:
        if not self._open:
            self._counted_until_s = now_s
        self._open += 1

    def stop(self, now_s: float) -> None:
        self.seconds += now_s - self._counted_until_s
        self._counted_until_s = now_s
        self._open -= 1


class TenantStats:
    def __init__(self) -> None:
        self._since = int(time.time())
        self._tallies: defaultdict[str, defaultdict[str, Tally]] = defaultdict(lambda: defaultdict(Tally))
        # Requests overlap, so a total's busy time is not the sum of its parts', and each selection needs a clock.
        self._clocks: defaultdict[_Selection, _BusyClock] = defaultdict(_BusyClock)

    def add(self, tenant: str, model_name: str, tally: Tally) -> None:
        self._tallies[tenant][model_name].add(tally)

    @contextmanager
    def generating(self, tenant: str, model_name: str) -> Iterator[None]:
        clocks, now_s = [self._clocks[each] for each in product((tenant, None), (model_name, None))], time.monotonic()
        for clock in clocks:
            clock.start(now_s)
        try:
            yield
        finally:
            now_s = time.monotonic()
            for clock in clocks:
                clock.stop(now_s)

    def of(self, caller: str, model_name: str | None = None) -> Stats:
        """Returns what the caller may see, for one model or for all."""
        totals = self._totals(caller, None if caller == OPERATOR else caller, model_name)
        stats = Stats(tenant=caller or None, since=self._since, **msgspec.structs.asdict(totals))
        if caller == OPERATOR and self._tallies.keys() - {OPERATOR}:
            each = {tenant or ADMIN: self._totals(caller, tenant, model_name) for tenant in self._tallies}
            stats.by_tenant = {tenant: own for tenant, own in each.items() if own.requests}
        return stats

    def _totals(self, caller: str, tenant: str | None, model_name: str | None) -> TenantTotals:
        totals = TenantTotals(busy_seconds=self._busy_s(tenant, model_name))
        for owner in self._tallies if tenant is None else [tenant]:
            for name, tally in self._tallies.get(owner, {}).items():
                if model_name in (None, name):
                    # The names of a tenant's corpora are hidden from the operator too.
                    shown = tally if owner == caller else msgspec.structs.replace(tally, by_corpus={})
                    of_model = totals.by_model.setdefault(name, Totals(busy_seconds=self._busy_s(tenant, name)))
                    _add(totals, shown)
                    _add(of_model, shown)
        return totals

    def _busy_s(self, tenant: str | None, model_name: str | None) -> float:
        return clock.seconds if (clock := self._clocks.get((tenant, model_name))) else 0.0


def _add(totals: Totals, tally: Tally) -> None:
    """A rejected node does not say which corpus drafted it, so the corpora share the net saving by their tokens."""
    totals.add(tally)
    saved_s, tokens = tally.saved_by_source.get("corpus"), sum(tally.by_corpus.values())
    if saved_s is not None:
        for name, count in tally.by_corpus.items():
            totals.saved_by_corpus[name] = totals.saved_by_corpus.get(name, 0.0) + saved_s * count / tokens
