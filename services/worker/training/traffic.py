"""`--train`: keeping the answers of a worker's requests as examples."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from cachetools import LRUCache

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.sequence import Sequence
from draftmesh.services.worker.training.example_store import ExampleStore, folder_name
from draftmesh.services.worker.training.examples import Example, hash_of, is_held_out
from draftmesh.services.worker.training.recorder import Order, Owner, Recorder
from draftmesh.shared.tasks import repeating
from draftmesh.shared.training_folders import TrainingFolders

_WRITE_INTERVAL_S = 0.5
_REMEMBERED_ANSWERS = 1 << 14


class TrafficExamples:
    """Decides which requests are recorded, and writes their examples off the engine's thread."""

    def __init__(
        self,
        layers: tuple[int, ...],
        weights_id: str,
        folders: TrainingFolders,
        generation_of: Callable[[str], str | None],
        max_bytes: int,
    ) -> None:
        """`generation_of` gives a tenant's generation in the store, or None while that is not known."""
        self.recorder = Recorder(layers, self._order_for)
        self._name = folder_name("traffic", weights_id, layers)
        self._folders = folders
        self._generation_of = generation_of
        self._store = ExampleStore("traffic", max_bytes)
        self._recent: LRUCache[tuple[Owner, int, int], None] = LRUCache(_REMEMBERED_ANSWERS)
        self._lock = threading.Lock()  # At shutdown, the last write can overlap one whose task was cancelled.

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        async with repeating("keeping examples", lambda: asyncio.to_thread(self.write), _WRITE_INTERVAL_S):
            yield
        with suppress(DraftmeshError):
            await asyncio.to_thread(self.write)

    def write(self) -> None:
        with self._lock:
            by_owner: defaultdict[Owner, list[Example]] = defaultdict(list)
            for owner, example in self.recorder.take():
                # An answer that is given again and again, as to a health check, is no new text.
                answer = owner, example.id, hash_of(example.tokens[: example.path_rows].tolist())
                if answer not in self._recent:
                    by_owner[owner].append(example)
                self._recent[answer] = None
            for (tenant, generation), examples in by_owner.items():
                if self._generation_of(tenant) == generation:
                    self._store.add(self._folders.open(tenant, generation) / self._name, tenant, examples)

    def _order_for(self, sequence: Sequence) -> Order | None:
        request = sequence.request
        if not request.may_learn or (generation := self._generation_of(request.tenant)) is None:
            return None
        prompt_hash = hash_of(request.prompt_ids)
        return Order(
            owner=Owner(request.tenant, generation),
            start=len(sequence.tokens),
            id=prompt_hash,
            held_out=is_held_out(prompt_hash),
            keeps_prompt=False,
        )
