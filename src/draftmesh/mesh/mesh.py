"""`Mesh`: a gateway, an ingest server, a kv-index and the models' workers, run as child processes."""

import asyncio
import threading
import time
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Self

from draftmesh.errors import DraftmeshError
from draftmesh.mesh.console import MeshConsole
from draftmesh.mesh.launcher import Launcher
from draftmesh.mesh.launcher_app import serving_launcher
from draftmesh.mesh.lineup import Tables, lineup
from draftmesh.mesh.ports import reserved
from draftmesh.mesh.preparation import Plan, prepare
from draftmesh.mesh.settings import MeshSettings
from draftmesh.mesh.supervisor import Child, local_url, stop_all, wait_ready
from draftmesh.mesh.survey import models_budget
from draftmesh.shared.launcher_api import Offer
from draftmesh.shared.prefix_folder import PrefixFolder
from draftmesh.shared.secret import MeshSecret
from draftmesh.shared.settings import checked
from draftmesh.shared.store.base import CorpusKey, Manifest
from draftmesh.shared.tasks import repeating

_PROGRESS_INTERVAL_S = 15.0


class Mesh:
    """What `draftmesh up` runs. A mesh is entered once.

        async with Mesh(MeshSettings("owner/model", port=0)) as mesh:
            ...  # The model answers at mesh.url.

    A single model is loaded on entry, and stays. `models` names several, each with the settings that are its own, as in
    `{"owner/a": {}, "b": {"model": "b.gguf", "threads": 2}}`. Those load at their first request. With no model at all,
    the mesh offers whatever has been pulled.

    Leaving the block lets open requests finish, for up to `drain_s`. Cancelling the task while it waits for them kills
    the children. A mesh installs no signal handlers, and its children also end if this process is killed.

    The event loop must keep running, because it reads the children's logs and restarts a child that dies. Code that
    blocks should use `draftmesh.mesh.embedding.in_background`.
    """

    def __init__(self, settings: MeshSettings, models: Tables | None = None) -> None:
        self.settings = checked(settings)
        self._entries = lineup(self.settings, models or {})
        self._console = MeshConsole(self.settings.log_format)
        self._console.names_models = len(self._entries) != 1
        # Without keys every client is the operator, and some, such as Zed, pin every model that they ask for.
        self._launcher = Launcher(models_budget(self.settings), self._console, firm_pins=self.settings.has_keys)
        self._resources = AsyncExitStack()
        self._plan: Plan | None = None
        self._services: list[Child] = []
        """The children that belong to no model, the gateway first."""
        self._workers: list[Child] = []
        """The workers of a single model that stays. The launcher has all others."""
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

    @property
    def corpora(self) -> list[Manifest]:
        """The corpora that the offered models drafted from when this mesh started."""
        return [each for each in self._prepared().corpora if each.key.model_name in self._launcher.offers]

    @property
    def offers(self) -> list[Offer]:
        """The models that requests may name, once the mesh has been entered."""
        return list(self._launcher.offers.values())

    @property
    def model_settings(self) -> list[MeshSettings]:
        """The settings of each named model."""
        return [model.settings for model in self._prepared().models]

    def prepare(self) -> None:
        """Checks the settings, fetches the models and publishes the corpora. It blocks, and needs no event loop.

        Entering the mesh does this in a thread, which cannot be interrupted. A command calls it first, on the main
        thread, so that Ctrl-C stops a download at once.
        """
        if self.settings.cache_dir:  # With models that load on demand, no worker would report a bad folder at start.
            PrefixFolder(self.settings.cache_dir).prepare()
        self._plan = self._plan or prepare(self.settings, self._entries, self._console, self._closed)

    async def __aenter__(self) -> Self:
        if self._services or self._closed.is_set():
            raise RuntimeError("A Mesh can be entered only once.")
        if not self._plan:
            await asyncio.to_thread(self.prepare)
        plan = self._prepared()
        for command, settings in plan.services:
            (self._workers if command == "worker" else self._services).append(Child(command, settings, self._console))
        try:
            self._resources.enter_context(reserved(plan.addresses))
            self._launcher.change_offers(plan.models)
            if plan.pulled:
                plan.pulled.offer(self._launcher)
            secret = MeshSecret(replace(self.settings, mesh_secret=plan.secret))
            await self._resources.enter_async_context(
                serving_launcher(self._launcher, plan.launcher_port, secret, self._rescan)
            )
            for service in self._services:
                service.start()
            if len(self._entries) == 1:
                await self.start(self._entries[0].name)
            await wait_ready(self._services)
        except BaseException:
            await self.__aexit__()
            raise
        for watcher in plan.watchers:
            watcher.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closed.set()
        if pulled := self._prepared().pulled:
            pulled.close()
        try:
            # The gateway stops first, because the requests that it drains need the other services, and perhaps a load.
            await stop_all(self._services[:1])
            await stop_all(self._last_children())
        finally:
            await asyncio.gather(*(child.stop(kill=True) for child in self._last_children()))
            await self._launcher.wait_closed()
            await self._resources.aclose()
            self._console.close()

    def _last_children(self) -> list[Child]:
        """Returns every child, and keeps the launcher from starting more."""
        return [*self._services, *self._workers, *self._launcher.close()]

    async def _rescan(self) -> None:
        if pulled := self._prepared().pulled:
            await pulled.rescan(self._launcher)

    async def start(self, model: str) -> None:
        """Starts the model's workers unless they are running, and returns when the gateway can route to them.

        If a worker cannot load the model, this raises the worker's error and leaves the other services running.
        """
        if not self._require_served(model).stays:
            ticket = object()
            try:
                await self._launcher.acquire(ticket, model)
            finally:
                self._launcher.release(ticket)
            return
        async with self._changing_workers:
            for worker in self._workers:
                worker.start()
            try:
                await self._wait_ready(model)
            except BaseException:
                await stop_all(self._workers)
                raise

    async def stop(self, model: str) -> None:
        """Ends the model's workers once their requests have finished.

        The gateway then answers with status 503 for a single model that stays. Any other loads at its next request.
        """
        if not self._require_served(model).stays:
            await self._launcher.unload(model)
            return
        async with self._changing_workers:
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

    def _require_served(self, model: str) -> Offer:
        if not self._services or self._closed.is_set():
            raise RuntimeError("The mesh is not running; use it in an `async with` block.")
        if model not in (offers := self._launcher.offers):
            message = f"This mesh serves only {', '.join(map(repr, offers))}, and not {model!r}."
            raise DraftmeshError(message, status=404, param="model", code="model_not_found")
        return offers[model]

    def _prepared(self) -> Plan:
        if not self._plan:
            raise RuntimeError("The mesh has not been prepared; use it in an `async with` block.")
        return self._plan
