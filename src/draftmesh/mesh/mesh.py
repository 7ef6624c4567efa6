"""`Mesh`: a gateway, an ingest server, a kv-index and a model's workers, run as child processes."""

import asyncio
import threading
import time
from typing import Self

from draftmesh.errors import DraftmeshError
from draftmesh.mesh.console import MeshConsole
from draftmesh.mesh.preparation import Plan, prepare
from draftmesh.mesh.settings import MeshSettings
from draftmesh.mesh.supervisor import Child, local_url, stop_all, wait_ready
from draftmesh.shared.settings import checked
from draftmesh.shared.store.base import CorpusKey
from draftmesh.shared.tasks import repeating

_PROGRESS_INTERVAL_S = 15.0


class Mesh:
    """What `draftmesh up` runs. A mesh is entered once, and serves the one model of its settings.

        async with Mesh(MeshSettings("owner/model", port=0)) as mesh:
            ...  # The model answers at mesh.url.

    Leaving the block lets open requests finish, for up to `drain_s`. Cancelling the task while it waits for them kills
    the children. A mesh installs no signal handlers, and its children also end if this process is killed.

    The event loop must keep running, because it reads the children's logs and restarts a child that dies. Code that
    blocks should use `draftmesh.mesh.embedding.in_background`.
    """

    def __init__(self, settings: MeshSettings) -> None:
        self.settings = checked(settings)
        self._console = MeshConsole(self.settings.log_format)
        self._plan: Plan | None = None
        self._services: list[Child] = []
        """The children that belong to no model, the gateway first."""
        self._workers: list[Child] = []
        self._changing_workers = asyncio.Lock()
        self._closed = threading.Event()

    @property
    def url(self) -> str:
        """The gateway's address, without /v1."""
        _, gateway = self._prepared().services[0]
        return local_url(gateway)

    @property
    def stored_corpora(self) -> list[CorpusKey]:
        """The corpora of every model that were in the store before this mesh started."""
        return self._prepared().stored_corpora

    def prepare(self) -> None:
        """Checks the settings, fetches the model and publishes the corpora. It blocks, and needs no event loop.

        Entering the mesh does this in a thread, which cannot be interrupted. A command calls it first, on the main
        thread, so that Ctrl-C stops a download at once.
        """
        self._plan = self._plan or prepare(self.settings, self._console, self._closed)

    async def __aenter__(self) -> Self:
        if self._services or self._closed.is_set():
            raise RuntimeError("A Mesh can be entered only once.")
        if not self._plan:
            await asyncio.to_thread(self.prepare)
        plan = self._prepared()
        for command, settings in plan.services:
            (self._workers if command == "worker" else self._services).append(Child(command, settings, self._console))
        try:
            for service in self._services:
                service.start()
            await self.start(self.settings.model_name)
        except BaseException:
            await self.__aexit__()
            raise
        for watcher in plan.watchers:
            watcher.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closed.set()
        try:
            # The gateway stops first, because the requests that it drains need the other services.
            await stop_all(self._services[:1], [*self._services[1:], *self._workers])
        finally:
            self._console.close()

    async def start(self, model: str) -> None:
        """Starts the model's workers unless they are running, and returns when the gateway can route to them.

        If a worker cannot load the model, this raises the worker's error and leaves the other services running.
        """
        async with self._changing_workers:
            self._require_served(model)
            for worker in self._workers:
                worker.start()
            try:
                await self._wait_ready(model)
            except BaseException:
                await stop_all(self._workers)
                raise

    async def stop(self, model: str) -> None:
        """Ends the model's workers once their requests have finished. The gateway then answers with status 503."""
        async with self._changing_workers:
            self._require_served(model)
            await stop_all(self._workers)

    async def _wait_ready(self, model: str) -> None:
        started_s = time.monotonic()

        async def report_progress() -> None:
            if (waited_s := time.monotonic() - started_s) >= _PROGRESS_INTERVAL_S:
                is_loading = not all(worker.is_ready for worker in self._workers)
                activity = f"loading {model}" if is_loading else f"waiting for {self.url}/health to pass"
                self._console.announce(f"Still {activity}, after {waited_s:.0f} s.")

        async with repeating("reporting progress", report_progress, _PROGRESS_INTERVAL_S):
            await wait_ready([*self._services, *self._workers])

    def _require_served(self, model: str) -> None:
        if not self._services or self._closed.is_set():
            raise RuntimeError("The mesh is not running; use it in an `async with` block.")
        if model != self.settings.model_name:
            message = f"This mesh serves only {self.settings.model_name!r}, and not {model!r}."
            raise DraftmeshError(message, status=404, param="model", code="model_not_found")

    def _prepared(self) -> Plan:
        if not self._plan:
            raise RuntimeError("The mesh has not been prepared; use it in an `async with` block.")
        return self._plan
