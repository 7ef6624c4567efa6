"""Offering whatever has been pulled, also while the mesh runs."""

import asyncio
import threading
import time

from draftmesh.mesh.console import MeshConsole
from draftmesh.mesh.corpora import publish_corpora
from draftmesh.mesh.launcher import Launcher
from draftmesh.mesh.lineup import pulled_entry
from draftmesh.mesh.settings import MeshSettings
from draftmesh.mesh.survey import Surveyed, survey
from draftmesh.shared.model_files.catalog import everything_pulled


class PulledModels:
    def __init__(self, settings: MeshSettings, console: MeshConsole) -> None:
        self._settings, self._console = settings, console
        self._paths: dict[str, str] = {}
        """Where each model was when it was last surveyed, whether or not it could be served."""
        self._surveyed: dict[str, Surveyed] = {}
        self._offered: dict[str, Surveyed] = {}
        self._stop_watching: dict[str, threading.Event] = {}
        self._scanning = asyncio.Lock()
        self._scan_began_s = -1.0

    def scan(self) -> None:
        """Surveys the models that are new or have moved, and publishes their corpora. It blocks."""
        paths = {model.name: str(model.path) for model in everything_pulled() if model.path}
        new = [
            pulled_entry(self._settings, name, path) for name, path in paths.items() if self._paths.get(name) != path
        ]
        findings = survey(new, are_pulled=True)
        for name in [name for name, path in self._paths.items() if paths.get(name) != path]:
            self._surveyed.pop(name, None)
            self._stop_watching.pop(name, threading.Event()).set()
        self._paths = paths
        self._surveyed |= {model.offer.name: model for model in findings.models}
        for name, reason in findings.skipped.items():
            self._console.warn(f"{name} is not served. {reason}")
        for model in findings.models:
            if model.refusal:
                self._console.warn(model.refusal)
            elif model.offer.task == "generate":
                stop = self._stop_watching[model.offer.name] = threading.Event()
                for watcher in publish_corpora(model.settings, stop):
                    watcher.start()

    def offer(self, launcher: Launcher) -> None:
        """Hands the last scan to the launcher. A model that is loaded keeps its files until a later call."""
        stale = [name for name, model in self._offered.items() if self._surveyed.get(name) is not model]
        withdrawn = list(filter(launcher.is_unused, stale))
        for name in withdrawn:
            del self._offered[name]
        added = {name: model for name, model in self._surveyed.items() if name not in self._offered}
        self._offered |= added
        launcher.change_offers(list(added.values()), withdrawn)

    async def rescan(self, launcher: Launcher) -> None:
        """Callers that arrive during one scan share the next."""
        asked_s = time.monotonic()
        async with self._scanning:
            if self._scan_began_s < asked_s:
                self._scan_began_s = time.monotonic()
                scanning = asyncio.ensure_future(asyncio.to_thread(self._scan_or_warn))
                try:
                    await asyncio.shield(scanning)
                finally:
                    await asyncio.wait([scanning])  # The thread cannot be cancelled, and must not overlap the next.
                self.offer(launcher)

    def close(self) -> None:
        for stop in list(self._stop_watching.values()):
            stop.set()

    def _scan_or_warn(self) -> None:
        try:
            self.scan()
        except Exception as error:  # The gateway waits for this scan to end before it lists the models.
            self._console.warn(f"Looking for pulled models failed. {error}")
