"""Which model a request to the ingest server is about, and what the server keeps for each."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import structlog
from aiohttp import web
from prometheus_client import CollectorRegistry

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.building import vocabulary_size
from draftmesh.services.ingest.learning import LearnedCorpora
from draftmesh.services.ingest.metrics import IngestMetrics
from draftmesh.services.ingest.settings import IngestSettings
from draftmesh.shared.learning import Outputs
from draftmesh.shared.merged_metrics import MergedCollector
from draftmesh.shared.model_files import open_model
from draftmesh.shared.store.base import OPERATOR, CorpusKey, Store
from draftmesh.shared.tenants import model_from

log = structlog.get_logger()


@dataclass(frozen=True)
class IngestModel:
    name: str
    source: str
    """Where the model's tokenizer is, as --model would name it."""
    metrics: IngestMetrics


_MODEL = web.RequestKey("ingest_model", IngestModel)


class IngestModels:
    """The server's own --model, the models that a gateway names, and those that have workers in the store.

    No tokenizer stays in memory: a build reads its own, in a child process.
    """

    _store: Store

    def __init__(self, settings: IngestSettings, registry: CollectorRegistry) -> None:
        self._settings = settings
        self._metrics: dict[str, IngestMetrics] = {}
        self._registries: list[CollectorRegistry] = []
        registry.register(MergedCollector(lambda: list(self._registries)))
        self._learned: dict[tuple[str, str], LearnedCorpora] = {}
        """By the model's name and its tokenizer's fingerprint, since a name may be given to another model."""
        self._rebuilding = AsyncExitStack()
        self._own: IngestModel | None = None
        if settings.model:
            files = open_model(settings.model)
            self._own = self._model(settings.model_name, str(files.path))
            vocab_size = vocabulary_size(files.tokenizer(control_tokens=False))
            self._own_learned = self._add_learned(self._own, files.tokenizer_fingerprint, vocab_size)

    @asynccontextmanager
    async def learning(self, store: Store) -> AsyncIterator[None]:
        self._store = store
        async with self._rebuilding:
            for learned in self._learned.values():
                await self._rebuilding.enter_async_context(learned.rebuilding(store))
            yield

    async def of(self, request: web.Request) -> IngestModel:
        """A request keeps the model that it was first found to mean, even if workers come or go during its upload."""
        if _MODEL not in request:
            request[_MODEL] = await self._find(request)
        model: IngestModel = request[_MODEL]
        return model

    async def path_of(self, model: IngestModel, tenant: str) -> Path:
        """Only the operator is told why the files cannot be read, since the cause names the server's paths."""
        try:
            return (await asyncio.to_thread(open_model, model.source)).path
        except DraftmeshError as error:
            log.warning("cannot read the model", model=model.name, cause=str(error))
            cause = str(error) if tenant == OPERATOR else "its log has the cause."
            message = f"The ingest server cannot read the files of {model.name!r}: {cause}"
            raise DraftmeshError(message, status=503, param="model", code="model_unreadable") from None

    async def learn(self, model: IngestModel, batch: Outputs) -> None:
        if model is self._own:
            learned = self._own_learned
        elif (key := (model.name, batch.tokenizer_fingerprint)) in self._learned:
            learned = self._learned[key]
        elif batch.vocab_size:
            learned = self._add_learned(model, batch.tokenizer_fingerprint, batch.vocab_size)
            await self._rebuilding.enter_async_context(learned.rebuilding(self._store))
        else:
            raise DraftmeshError("For a gateway of an earlier release, give the ingest server its --model.", status=409)
        learned.add(batch)

    def forget_learned(self, key: CorpusKey) -> None:
        for (name, _), learned in self._learned.items():
            if name == key.model_name:
                learned.forget(key.tenant)

    async def _find(self, request: web.Request) -> IngestModel:
        own = self._own
        if named := model_from(request.headers):
            return own if own and named[0] == own.name else self._model(*named)
        name = request.query.get("model")
        if own and (not name or name in (own.name, self._settings.model)):
            return own
        workers = await self._store.every_worker()
        sources = {each.model_name: each.model_source or each.model_name for each in workers if each.task == "generate"}
        known = " or ".join(map(repr, sorted({*sources, own.name} if own else sources)))
        if not name and len(sources) > 1:
            raise DraftmeshError(f"Several models have workers; set `model` to {known}.", param="model")
        if (name := name or next(iter(sources), "")) in sources:
            return self._model(name, sources[name])
        message = f"This server has the model {known}, not {name!r:.200}."
        if not known:
            message = "No model that generates text has a worker; start one, or give the ingest server a --model."
        raise DraftmeshError(message, status=404, param="model", code="model_not_found")

    def _model(self, name: str, source: str) -> IngestModel:
        if name not in self._metrics:
            self._registries.append(CollectorRegistry())
            self._metrics[name] = IngestMetrics(self._registries[-1], name)
        return IngestModel(name, source, self._metrics[name])

    def _add_learned(self, model: IngestModel, fingerprint: str, vocab_size: int) -> LearnedCorpora:
        settings = replace(self._settings, model=model.source, served_model_name=model.name)
        learned = self._learned[model.name, fingerprint] = LearnedCorpora(
            settings, fingerprint, vocab_size, model.metrics
        )
        return learned
