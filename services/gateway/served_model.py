"""Everything in the gateway that belongs to one model."""

import asyncio
import contextvars
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import structlog
from aiohttp import ClientSession

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.backends.failover import RetryBudget
from draftmesh.services.gateway.backends.pool import Pool
from draftmesh.services.gateway.backends.vocabulary import Vocabulary
from draftmesh.services.gateway.generate import Generator
from draftmesh.services.gateway.generation.scopes import Scopes
from draftmesh.services.gateway.ingest_client import IngestClient
from draftmesh.services.gateway.learning import Learner
from draftmesh.services.gateway.metrics import Metrics
from draftmesh.services.gateway.output.token_bytes import TokenBytes
from draftmesh.services.gateway.prompt.encoder import PromptEncoder
from draftmesh.services.gateway.request_log import LogFile, RequestLog
from draftmesh.services.gateway.settings import GatewaySettings
from draftmesh.services.gateway.stats import TenantStats
from draftmesh.shared.model_files import open_model
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.model_task import Task
from draftmesh.shared.secret import MeshSecret
from draftmesh.shared.service import release_free_memory
from draftmesh.shared.store.base import Store
from draftmesh.shared.tasks import repeating

State = Literal["unloaded", "loading", "loaded", "failed"]

log = structlog.get_logger()


@dataclass(frozen=True, kw_only=True)
class Shared:
    """What all the models of a gateway have in common."""

    secret: MeshSecret
    ingest: IngestClient | None
    stats: TenantStats
    request_log: LogFile | None


@dataclass(frozen=True, kw_only=True)
class ModelStatus:
    """What can be said of a model without loading it. None means that the gateway does not know."""

    state: State
    context_length: int | None = None
    weights_id: str | None = None
    size_bytes: int | None = None
    """The size of the weights on disk."""
    modified: float = field(default_factory=time.time)
    """When the weights were written, or else when the gateway learned of the model, in Unix time."""
    memory_bytes: int | None = None
    expires: float | None = None
    """When the model will be unloaded if it stays idle, in Unix time. None if it stays, or is not loaded."""


@dataclass(frozen=True, kw_only=True)
class _Opened:
    """The parts of a model that take memory, above all its tokenizers."""

    files: ModelFiles
    fingerprint: str
    vocabulary: Vocabulary
    generator: Generator | None = None


class ServedModel:
    """A model's pool of backends, its metrics and, while it is open, its tokenizer and background tasks.

    A closed model holds no tokenizer and probes nothing. A handler gets its model from `read_request`, which keeps it
    open and loaded until the handler ends.
    """

    def __init__(self, settings: GatewaySettings, shared: Shared, task: Task = "generate") -> None:
        self.name, self.task, self.settings = settings.model_name, task, settings
        self.pool = Pool(settings, shared.secret)
        self._retries = RetryBudget(settings.max_requests)
        self.metrics = Metrics(settings.metrics_prefix, self.name, self.pool, self._retries)
        self.users = 0
        """The number of requests that hold the model open."""
        self.offered = ModelStatus(state="loading")
        """The status as far as it does not come from the backends."""
        self.failure: DraftmeshError | None = None
        """Why the model's files could not be read, the last time that it was opened."""
        self._shared = shared
        self._opened: _Opened | None = None
        self._serving: asyncio.Task[None] | None = None
        self._settled, self._closing = asyncio.Event(), asyncio.Event()

    @property
    def files(self) -> ModelFiles:
        """Of a closed model, the files are opened anew and not kept. That blocks, so read them in a thread."""
        return self._opened.files if self._opened else open_model(self.settings.model)

    @property
    def generator(self) -> Generator:
        generator = self._opened.generator if self._opened else None
        assert generator, "`read_request` opens the model and checks its task."
        return generator

    @property
    def encoder(self) -> PromptEncoder:
        return self.generator.encoder

    @property
    def is_open(self) -> bool:
        """Whether the model is open, or on its way there."""
        return self._serving is not None and not self._serving.done() and not self._closing.is_set()

    def status(self) -> ModelStatus:
        if not self.pool.ready():
            return replace(self.offered, state="failed") if self.failure else self.offered
        weights_id = next((info.weights_id for info in self.pool.worker_infos()), None)
        return replace(self.offered, state="loaded", context_length=self.pool.max_model_len(), weights_id=weights_id)

    def read_files(self) -> None:
        """Reads the tokenizer now, so that a gateway whose own --model is at fault does not start."""
        self._opened = self._read_files()
        self.task = self._opened.files.task

    def open(self, store: Store, client: ClientSession) -> None:
        """Starts to read the tokenizer in a thread, and then to probe the backends."""
        if self.is_open:
            return
        self._settled, self._closing = asyncio.Event(), asyncio.Event()
        serving = self._serve(self._serving, store, client, self._settled, self._closing)
        # The context is empty so that the model's log lines do not carry the id of the request that opened it.
        self._serving = asyncio.create_task(serving, name=f"serving {self.name}", context=contextvars.Context())

    async def until_open(self) -> None:
        await self._settled.wait()
        if self.failure:
            raise DraftmeshError(str(self.failure), status=self.failure.status, code=self.failure.code)

    def close(self) -> None:
        self._closing.set()

    async def until_closed(self) -> None:
        if self._serving:
            await asyncio.shield(self._serving)

    async def _serve(
        self,
        previous: asyncio.Task[None] | None,
        store: Store,
        client: ClientSession,
        settled: asyncio.Event,
        closing: asyncio.Event,
    ) -> None:
        if previous:
            await previous
        try:
            async with AsyncExitStack() as tasks:
                self._opened = self._opened or await asyncio.to_thread(self._read_files)
                await self._start_tasks(tasks, self._opened, store, client)
                self.failure = None
                settled.set()
                await closing.wait()
        except Exception as error:
            if not self.failure:
                log.warning("cannot serve a model", model=self.name, cause=str(error))
            message = f"The gateway cannot read the files of {self.name!r}: {str(error).rstrip('.')}."
            self.failure = DraftmeshError(message, status=503, code="model_failed")
        finally:
            self._opened = None
            settled.set()
        release_free_memory()

    async def _start_tasks(self, tasks: AsyncExitStack, opened: _Opened, store: Store, client: ClientSession) -> None:
        pool = self.pool
        await tasks.enter_async_context(pool.probing(opened.fingerprint, opened.vocabulary))
        # Workers are found in a loop of their own, so that a store that hangs does not hold up the probes.
        await tasks.enter_async_context(
            repeating("finding workers", partial(pool.discover, store), pool.poll_interval_s)
        )
        if opened.generator:
            await tasks.enter_async_context(opened.generator.learner.sending(client))
            await tasks.enter_async_context(opened.generator.request_log.writing())

    def _read_files(self) -> _Opened:
        files = self.files
        with suppress(DraftmeshError, OSError, ValueError):  # A gateway needs no weights, and may have none.
            stats = [path.stat() for path in files.weight_paths]
            size_bytes, modified = sum(each.st_size for each in stats), max(each.st_mtime for each in stats)
            self.offered = replace(self.offered, size_bytes=size_bytes, modified=modified)
        fingerprint = files.tokenizer_fingerprint
        if files.task != "generate":
            return _Opened(files=files, fingerprint=fingerprint, vocabulary=Vocabulary(0, frozenset(), []))
        generator = self._new_generator(files)
        vocabulary = Vocabulary.of(generator.encoder.tokenizer, files.end_token_ids)
        return _Opened(files=files, fingerprint=fingerprint, vocabulary=vocabulary, generator=generator)

    def _new_generator(self, files: ModelFiles) -> Generator:
        settings, shared, encoder = self.settings, self._shared, PromptEncoder(files)
        return Generator(
            model_name=self.name,
            encoder=encoder,
            token_bytes=TokenBytes(encoder.tokenizer),
            sampling_defaults=files.sampling_defaults,
            scopes=Scopes(shared.secret, settings.has_keys),
            pool=self.pool,
            retries=self._retries,
            metrics=self.metrics,
            learner=Learner(shared.ingest if settings.learn else None, self.name, files.tokenizer_fingerprint),
            stats=shared.stats,
            request_log=RequestLog(shared.request_log, self.name, encoder.tokenizer, files.end_token_ids),
        )
