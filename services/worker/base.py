"""What every worker does, whatever its model is for: its identity, its heartbeat and its place on the cores."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import structlog
from aiohttp import web
from prometheus_client import CollectorRegistry, Gauge

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.settings import WorkerSettings
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.model_files.identity import weights_id
from draftmesh.shared.own_address import current_url, is_lost
from draftmesh.shared.secret import MeshSecret
from draftmesh.shared.service import OWN_URL, service_app
from draftmesh.shared.store import open_store
from draftmesh.shared.store.base import Store
from draftmesh.shared.tasks import repeating
from draftmesh.shared.wire import MSGPACK, WorkerInfo

_HEARTBEAT_S = 1.0
_MAX_BODY_BYTES = 32 << 20

log = structlog.get_logger()


class BaseWorker(ABC):
    """A subclass loads its model within `identifying`, and adds its routes and metrics in `attach`."""

    url: str
    weights_id: str

    def __init__(self, files: ModelFiles, settings: WorkerSettings) -> None:
        self.files = files
        self.settings = settings
        self.secret = MeshSecret(settings)
        # A gateway has another working directory. Any name that is no path is left as it is.
        self._model_source = _absolute(settings.model) if Path(settings.model).exists() else settings.model
        self.failure: str | None = None
        """If set, `/health` answers 503 with it."""

    @abstractmethod
    def attach(self, app: web.Application, registry: CollectorRegistry) -> None: ...

    @abstractmethod
    def running(self, store: Store) -> contextlib.AbstractAsyncContextManager[None]:
        """Runs the worker's threads and tasks. Heartbeats are sent while the block runs."""

    @abstractmethod
    def info(self) -> WorkerInfo:
        """Returns `info_with` the fields that depend on the model."""

    def info_with(self, *, arithmetic: str, **fields: Any) -> WorkerInfo:
        """`arithmetic` is the runner's fingerprint, which names all but the weights that the results depend on."""
        return WorkerInfo(
            url=self.url,
            model_name=self.settings.model_name,
            task=self.files.task,
            model_source=self._model_source,
            chat_template=self.settings.chat_template and _absolute(self.settings.chat_template),
            tokenizer_fingerprint=self.files.tokenizer_fingerprint,
            fingerprint=f"{arithmetic}/{self.weights_id}",
            weights_id=self.weights_id,
            **fields,
        )

    @contextlib.contextmanager
    def identifying(self) -> Iterator[None]:
        """Sets `weights_id` by the end of the block, which loads the weights. Refuses unexpected files."""
        files, settings = self.files, self.settings
        arguments = files, settings.quantize, settings.data_path
        if settings.tokenizer_fingerprint:
            self._require_expected("tokenizer", files.tokenizer_fingerprint, settings.tokenizer_fingerprint)
        with ThreadPoolExecutor(1, "checksum") as thread:  # The first start on a file reads all of it for this.
            before = thread.submit(weights_id, *arguments)
            if settings.weights_id:
                self._require_expected("weights", before.result(), settings.weights_id)
            yield
        self.weights_id, _ = before.result(), files.tokenizer_fingerprint  # A bad tokenizer must fail the start.
        # The files may have been replaced while they were read.
        self._require_expected("weights", weights_id(*arguments), self.weights_id)

    def application(self) -> web.Application:
        registry = CollectorRegistry()
        app = service_app(self.settings, registry, lambda: self.failure, max_body_bytes=_MAX_BODY_BYTES)
        self.secret.guard(app, lambda: self.url)
        app.cleanup_ctx.append(self.lifetime)
        app.router.add_get("/info", self._send_info)
        self.attach(app, registry)
        meaning, labels = "The worker's model and its task, as labels.", ["model_name", "task"]
        model = Gauge("draftmesh_worker_model_info", meaning, labels, registry=registry)
        model.labels(self.settings.model_name, self.files.task).set(1)
        return app

    async def lifetime(self, app: web.Application) -> AsyncIterator[None]:
        self.url = app[OWN_URL]
        async with open_store(self.settings) as store, self.secret.following(store), self.running(store):
            async with (
                repeating("heartbeat", lambda: store.heartbeat(self.info()), _HEARTBEAT_S),
                repeating("following the own address", self._follow_address, _HEARTBEAT_S),
            ):
                yield
            with contextlib.suppress(DraftmeshError):  # If this fails, the worker's heartbeat expires anyway.
                await store.leave(self.info())

    async def _follow_address(self) -> None:
        """The next heartbeat announces a new address, and that of the old one expires."""
        if not is_lost(self.settings.host, self.url):
            return
        if (url := await asyncio.to_thread(current_url, self.settings.host, self.url)) != self.url:
            log.warning("the worker's address has changed", url=url, before=self.url)
            self.url = url

    async def _send_info(self, request: web.Request) -> web.Response:
        return web.Response(body=msgspec.msgpack.encode(self.info()), content_type=MSGPACK)

    def _require_expected(self, part: str, found: str, expected: str | None) -> None:
        """Refuses to start with other files than the mesh expects, since the gateway would never use this worker.

        The supervisor keeps restarting the worker, so it recovers once the files are repaired.
        """
        if expected and found != expected:
            raise DraftmeshError(
                f"The {part} in {self.files.path} changed: the mesh expects {expected[:16]}, but this worker found "
                f"{found[:16]}. Put the earlier files back, or restart the mesh to serve these."
            )


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
