"""The models of a gateway that runs as a separate service: those that have workers in the store."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

import structlog

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.served_model import ServedModel, Shared
from draftmesh.services.gateway.served_models import ServedModels
from draftmesh.services.gateway.settings import GatewaySettings
from draftmesh.shared.model_task import Task
from draftmesh.shared.store.base import FORGET_WORKER_S
from draftmesh.shared.tasks import repeating
from draftmesh.shared.wire import WorkerInfo

_POLL_S = 1.0
_FIRST_LISTING_S = 1.0

log = structlog.get_logger()


class _Origin(NamedTuple):
    """What a worker says of its model's files. When this changes, the gateway has to read them again."""

    source: str
    task: Task
    tokenizer_fingerprint: str
    chat_template: str | None

    @classmethod
    def of(cls, worker: WorkerInfo) -> "_Origin":
        # A worker of an earlier release names no source. Its model's name is its --model, unless it was given another.
        source = worker.model_source or worker.model_name
        return cls(source, worker.task, worker.tokenizer_fingerprint, worker.chat_template)


class DiscoveredModels(ServedModels):
    """A model whose last worker has gone is no longer listed, but is remembered for `FORGET_WORKER_S`.

    Until then its requests get a 503, which clients retry, and a request without a name does not move to another model.
    """

    def __init__(self, settings: GatewaySettings, shared: Shared) -> None:
        super().__init__(settings, shared)
        self._origins: dict[str, _Origin] = {}
        self._seen_s: dict[str, float] = {}
        self._listed = asyncio.Event()

    def __iter__(self) -> Iterator[ServedModel]:
        return (model for model in super().__iter__() if model.is_wanted)

    def _listing_problem(self) -> str | None:
        return None if self._listed.is_set() else "The gateway has not been able to read the store; its log says why."

    @asynccontextmanager
    async def _following(self) -> AsyncIterator[None]:
        if self._settings.only_model:
            yield
            return
        async with repeating("finding models", self._discover, _POLL_S):
            if not self.default:
                with suppress(TimeoutError):  # `unready_reason` reports it.
                    await asyncio.wait_for(self._listed.wait(), _FIRST_LISTING_S)
            yield

    @asynccontextmanager
    async def _loaded(self, model: ServedModel, keep_alive_s: float | None) -> AsyncIterator[None]:
        # A request never opens a model here, since that may download its tokenizer.
        if not model.is_wanted:
            raise DraftmeshError(f"No worker is ready for {model.name!r}: none is in the store.", status=503)
        await model.until_open()
        if model is not self.default and model.pool.has_unprobed_workers():
            await model.pool.probe_now()
        yield

    async def _discover(self) -> None:
        workers: defaultdict[str, list[WorkerInfo]] = defaultdict(list)
        for worker in await self._store.every_worker():
            workers[worker.model_name].append(worker)
        for name in sorted(workers.keys() | self._by_name.keys()):
            if not (self.default and name == self.default.name):
                self._update(name, workers[name])
        self._listed.set()

    def _update(self, name: str, workers: list[WorkerInfo]) -> None:
        model, now_s = self._by_name.get(name), time.monotonic()
        if workers:
            self._seen_s[name] = now_s
            if not model or self._origins[name] not in map(_Origin.of, workers):
                model = self._add(name, max(workers, key=lambda worker: bool(worker.model_source)))
            self._want(model, True)
        elif model and model.pool.ready():  # The store has lost its data, or cannot record heartbeats.
            self._seen_s[name] = now_s
        elif model:
            self._want(model, False)
            if now_s > self._seen_s[name] + FORGET_WORKER_S:
                self._retire(model)
                del self._origins[name], self._seen_s[name]
        if model:
            model.pool.list_workers(worker.url for worker in workers)

    def _add(self, name: str, worker: WorkerInfo) -> ServedModel:
        if old := self._by_name.get(name):
            self._retire(old)
        origin = self._origins[name] = _Origin.of(worker)
        log.info("found a model", model=name, source=origin.source, task=origin.task)
        settings = replace(self._settings.for_model(name, origin.source), chat_template=origin.chat_template)
        model = self._by_name[name] = ServedModel(settings, self._shared, origin.task, "store")
        return model
