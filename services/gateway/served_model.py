"""Everything in the gateway that belongs to one model."""

import asyncio
import contextvars
import math
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import structlog
from aiohttp import ClientSession
from tokenizers import Tokenizer

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.backends.failover import RetryBudget
from draftmesh.services.gateway.backends.pool import Pool
from draftmesh.services.gateway.backends.vocabulary import Vocabulary
from draftmesh.services.gateway.embed import Embedder
from draftmesh.services.gateway.generate import Generator
from draftmesh.services.gateway.generation.scopes import Scopes
from draftmesh.services.gateway.ingest_client import IngestClient
from draftmesh.services.gateway.learning import Learner
from draftmesh.services.gateway.metrics import Metrics
from draftmesh.services.gateway.model_status import ModelStatus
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

NamedBy = Literal["flag", "store", "launcher"]
"""How the gateway learned of a model. Only the model of its --model has to look for its own workers."""

log = structlog.get_logger()


@dataclass(frozen=True, kw_only=True)
class Shared:
    """What all the models of a gateway have in common."""

    secret: MeshSecret
    ingest: IngestClient | None
    stats: TenantStats
    request_log: LogFile | None


@dataclass(frozen=True, kw_only=True)
class _Opened:
    """The parts of a model that take memory, above all its tokenizers."""

    files: ModelFiles
    tokenizer: Tokenizer
    fingerprint: str
    vocabulary: Vocabulary
    generator: Generator | None
    embedder: Embedder | None
    on_disk: tuple[int, float] | None
    """The size of the weights and when they were written, if this machine has them."""


class ServedModel:
    """A model's pool of backends, its metrics and, while it is open, its tokenizer and background tasks.

    A closed model holds no tokenizer and probes nothing. A handler gets its model from `read_request`, which keeps it
    open and loaded until the handler ends.
    """

    def __init__(
        self, settings: GatewaySettings, shared: Shared, task: Task = "generate", named_by: NamedBy = "flag"
    ) -> None:
        self.name, self.task, self.settings = settings.model_name, task, settings
        self.pool = Pool(settings, shared.secret, is_supervised=named_by == "launcher")
        self._retries = RetryBudget(settings.max_requests)
        self.metrics = Metrics(settings.metrics_prefix, self.name, self.pool, self._retries, self.status)
        self.users = 0
        """The number of requests that hold the model open."""
        self.is_wanted = False
        """Whether the model stays open without a request, since it has workers or is meant to."""
        self.offered = ModelStatus(state="unavailable")
        """The status as far as it comes neither from the backends nor from the files."""
        self.failure: str | None = None
        """Why the model's files could not be read, the last time that it was opened."""
        self.failed_s = -math.inf
        self._shared, self._named_by = shared, named_by
        self._opened: _Opened | None = None
        self._serving: asyncio.Task[None] | None = None
        self._settled, self._closing = asyncio.Event(), asyncio.Event()
        self._is_shutting_down = False

    @property
    def files(self) -> ModelFiles:
        """Of a closed model, the files are opened anew and not kept. That blocks, so read them in a thread."""
        return self._opened.files if self._opened else self._open_files(offline=True)

    @property
    def tokenizer(self) -> Tokenizer:
        assert self._opened, "`read_request` opens the model."
        return self._opened.tokenizer

    @property
    def generator(self) -> Generator:
        generator = self._opened.generator if self._opened else None
        assert generator, "`read_request` opens the model and checks its task."
        return generator

    @property
    def embedder(self) -> Embedder:
        embedder = self._opened.embedder if self._opened else None
        assert embedder, "`read_request` opens the model and checks its task."
        return embedder

    @property
    def encoder(self) -> PromptEncoder:
        return self.generator.encoder

    @property
    def is_closed(self) -> bool:
        return self._serving is None or self._serving.done()

    def status(self) -> ModelStatus:
        status = self.offered
        if status.size_bytes is None and self._opened and (on_disk := self._opened.on_disk):
            status = replace(status, size_bytes=on_disk[0], modified=on_disk[1])
        if not self.pool.ready():
            return replace(status, state="unavailable") if self.failure and self.is_wanted else status
        weights_id = next((info.weights_id for info in self.pool.worker_infos()), None)
        return replace(status, state="loaded", context_length=self.pool.max_model_len(), weights_id=weights_id)

    def read_files(self) -> None:
        """Reads the tokenizer now, so that a gateway whose own --model is at fault does not start."""
        self._opened = self._read_files()
        self.task = self._opened.files.task

    def open(self, store: Store, client: ClientSession) -> None:
        """Starts to read the tokenizer in a thread, and then to probe the backends."""
        if not (self.is_closed or self._closing.is_set()):
            return
        self._settled, self._closing = asyncio.Event(), asyncio.Event()
        serving = self._serve(self._serving, store, client, self._settled, self._closing)
        # The context is empty so that the model's log lines do not carry the id of the request that opened it.
        self._serving = asyncio.create_task(serving, name=f"serving {self.name}", context=contextvars.Context())

    async def until_open(self) -> None:
        await self._settled.wait()
        if self.failure:
            raise DraftmeshError(self.failure, status=503, param="model", code="model_unreadable")

    def close(self) -> None:
        self._closing.set()

    async def shut_down(self) -> None:
        """Closes the model, and waits for its last answers to be logged and learned."""
        self._is_shutting_down = True
        self.close()
        if self._serving:
            await self._serving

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
                if not closing.is_set():
                    self._opened = self._opened or await asyncio.to_thread(self._read_files)
                    await self._start_tasks(tasks, self._opened, store, client)
                    self.failure = None
                settled.set()
                await closing.wait()
        except Exception as error:
            self._fail(error)
        finally:
            self._opened = None
            settled.set()
        if not self._is_shutting_down:
            release_free_memory()

    def _fail(self, error: Exception) -> None:
        is_explained = isinstance(error, DraftmeshError)
        cause = str(error).rstrip(".") if is_explained else "its log has the cause"
        if (failure := f"The gateway cannot read the files of {self.name!r}: {cause}.") != self.failure:
            log.warning("cannot read a model's files", model=self.name, cause=str(error), exc_info=not is_explained)
        self.failure, self.failed_s = failure, time.monotonic()

    async def _start_tasks(self, tasks: AsyncExitStack, opened: _Opened, store: Store, client: ClientSession) -> None:
        pool = self.pool
        await tasks.enter_async_context(pool.probing(opened.fingerprint, opened.vocabulary))
        if self._named_by == "flag":
            # Workers are found in a loop of their own, so that a store that hangs does not hold up the probes.
            finding = repeating("finding workers", partial(pool.discover, store), pool.poll_interval_s)
            await tasks.enter_async_context(finding)
        if opened.generator:
            await tasks.enter_async_context(opened.generator.learner.sending(client))
            await tasks.enter_async_context(opened.generator.request_log.writing())

    def _open_files(self, *, offline: bool) -> ModelFiles:
        return open_model(self.settings.model, offline=offline, chat_template=self.settings.chat_template)

    def _read_files(self) -> _Opened:
        files, on_disk = self._open_files(offline=self._named_by == "launcher"), None
        with suppress(DraftmeshError, OSError, ValueError):  # A gateway needs no weights, and may have none.
            stats = [path.stat() for path in files.weight_paths]
            on_disk = sum(each.st_size for each in stats), max(each.st_mtime for each in stats)
        generator = embedder = None
        if files.task == "generate":
            generator = self._new_generator(files)
            tokenizer = generator.encoder.tokenizer
        else:
            embedder = Embedder(self.name, files, self.pool, self.metrics, self._shared.stats)
            tokenizer = embedder.tokenizer
        return _Opened(
            files=files,
            tokenizer=tokenizer,
            fingerprint=files.tokenizer_fingerprint,
            vocabulary=Vocabulary.of(tokenizer, files.end_token_ids if generator else frozenset()),
            generator=generator,
            embedder=embedder,
            on_disk=on_disk,
        )

    def _new_generator(self, files: ModelFiles) -> Generator:
        settings, shared, encoder = self.settings, self._shared, PromptEncoder(files)
        ingest = shared.ingest.for_model(self.name, settings.model) if shared.ingest and settings.learn else None
        return Generator(
            model_name=self.name,
            encoder=encoder,
            token_bytes=TokenBytes(encoder.tokenizer),
            sampling_defaults=files.sampling_defaults,
            scopes=Scopes(shared.secret, settings.has_keys),
            pool=self.pool,
            retries=self._retries,
            metrics=self.metrics,
            learner=Learner(ingest, files.tokenizer_fingerprint, _highest_id(encoder.tokenizer) + 1 if ingest else 0),
            stats=shared.stats,
            request_log=RequestLog(shared.request_log, self.name, encoder.tokenizer, files.end_token_ids),
        )


def _highest_id(tokenizer: Tokenizer) -> int:
    highest: int = max(tokenizer.get_vocab().values())
    return highest
