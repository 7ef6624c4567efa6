"""Each tenant's totals since the start."""

import time
from collections import defaultdict

import msgspec

from draftmesh.shared.store.base import OPERATOR
from draftmesh.shared.tally import Stats, Tally


class TenantStats:
    def __init__(self) -> None:
        self._since = int(time.time())
        self._tallies: defaultdict[str, Tally] = defaultdict(Tally)

    def add(self, tenant: str, tally: Tally) -> None:
        self._tallies[tenant].add(tally)
        if tenant != OPERATOR:  # The names of a tenant's corpora are hidden from the operator too.
            self._tallies[OPERATOR].add(msgspec.structs.replace(tally, by_corpus={}))

    def of(self, tenant: str) -> Stats:
        return Stats(tenant=tenant or None, since=self._since, **msgspec.structs.asdict(self._tallies[tenant]))
