"""Each tenant's totals since the start."""

import time
from collections import defaultdict

import msgspec

from draftmesh.shared.store.base import OPERATOR
from draftmesh.shared.tally import Stats, Tally


class TenantStats:
    def __init__(self) -> None:
        self._since = int(time.time())
        self._tallies: defaultdict[str, defaultdict[str, Tally]] = defaultdict(lambda: defaultdict(Tally))

    def add(self, tenant: str, model_name: str, tally: Tally) -> None:
        self._tallies[tenant][model_name].add(tally)
        if tenant != OPERATOR:  # The names of a tenant's corpora are hidden from the operator too.
            self._tallies[OPERATOR][model_name].add(msgspec.structs.replace(tally, by_corpus={}))

    def of(self, tenant: str, model_name: str | None = None) -> Stats:
        """Returns the tenant's totals for one model, or for all."""
        by_model = {name: tally for name, tally in self._tallies[tenant].items() if model_name in (None, name)}
        stats = Stats(tenant=tenant or None, since=self._since, by_model=by_model)
        for tally in by_model.values():
            stats.add(tally)
        return stats
