"""`--train`: training each tenant's head while the host is idle, and publishing it if it is better."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import fields

import msgspec
import structlog

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.settings import EngineSettings, WorkerSettings
from draftmesh.services.worker.training import round_child
from draftmesh.services.worker.training.activity import TOUCH_INTERVAL_S, HostActivity
from draftmesh.services.worker.training.background import BackgroundProcess
from draftmesh.services.worker.training.candidate import Workspace, copy_incumbent, layers_of
from draftmesh.services.worker.training.example_store import folder_name
from draftmesh.services.worker.training.round_child import Job, Outcome
from draftmesh.services.worker.training.rounds import Round, next_round
from draftmesh.services.worker.training.traffic import TrafficExamples
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.store.base import Store
from draftmesh.shared.store.files import lock_folder, os_errors, private_folder
from draftmesh.shared.store.heads import TenantHeads
from draftmesh.shared.tasks import repeating
from draftmesh.shared.training_folders import TRAINING_FOLDER, TrainingFolders

IDLE_AFTER_S = 2.0
"""How long the host must have served nothing before a training starts or goes on."""
_LOOK_INTERVAL_S = 0.5
_WATCH_INTERVAL_S = 0.02  # A request to another worker stops the training within this time.
_FIRST_RETRY_S, _LONGEST_RETRY_S = 5.0, 3600.0

log = structlog.get_logger()


class IdleTrainer:
    """Of the workers that share a data folder, one at a time trains, and it yields to the requests of all."""

    def __init__(
        self,
        settings: WorkerSettings,
        files: ModelFiles,
        weights_id: str,
        store: Store,
        generation_of: Callable[[str], str | None],
    ) -> None:
        self._settings = settings
        self._model_path = files.path
        self._weights_id = weights_id
        self._layers = layers_of(files)
        self._store = store
        self._generation_of = generation_of
        self._folders = TrainingFolders(settings.data_path, settings.model_name)
        self._host_folder = settings.data_path / TRAINING_FOLDER
        max_bytes = int(settings.examples_gb * 2**30)
        self.traffic = TrafficExamples(self._layers, weights_id, self._folders, generation_of, max_bytes)
        self._activity = HostActivity(self._host_folder / "activity")
        self._requests = 0
        self._child: BackgroundProcess | None = None
        self._retry_s, self._not_before_s = _FIRST_RETRY_S, 0.0

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Keeps the training stopped while the block runs."""
        if self._child:
            self._child.pause()
        self._requests += 1
        self._activity.note()
        try:
            yield
        finally:
            self._requests -= 1
            self._activity.note()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with suppress(OSError):  # The first example to be written reports what is wrong with the folder.
            private_folder(self._host_folder)
        async with (
            self.traffic.writing(),
            repeating("noting activity", self._note_open_requests, TOUCH_INTERVAL_S),
            repeating("training", self._train_if_due, _LOOK_INTERVAL_S),
        ):
            yield

    async def _note_open_requests(self) -> None:
        if self._requests:
            self._activity.note()

    def _is_idle(self) -> bool:
        return self._activity.quiet_s() >= IDLE_AFTER_S and not self._requests

    async def _train_if_due(self) -> None:
        if not self._is_idle() or time.monotonic() < self._not_before_s:
            return
        with os_errors(f"write to {self._host_folder}"):
            try:
                lock = lock_folder(self._host_folder, timeout_s=0)
            except TimeoutError:  # Another worker is training.
                return
        with lock:
            if due := await asyncio.to_thread(self._next_round):
                # If the round fails, it stays due. The delay keeps a lasting fault, such as a full disk, from spinning.
                try:
                    await self._train(due)
                except Exception:
                    if self._generation_of(due.tenant) == due.generation:
                        self._not_before_s = time.monotonic() + self._retry_s
                        self._retry_s = min(2 * self._retry_s, _LONGEST_RETRY_S)
                        raise
                self._retry_s = _FIRST_RETRY_S

    def _next_round(self) -> Round | None:
        name = folder_name("traffic", self._weights_id, self._layers)
        folders = (folder / name for folder in self._folders.existing())
        return next_round(folders, self._generation_of, self._settings.train_after_tokens)

    async def _train(self, due: Round) -> None:
        heads, workspace = TenantHeads(self._store, self._settings.model_name, due.tenant), Workspace(due.folder)
        runs = [folder_name("run", self._weights_id, self._layers, own_prompts=own) for own in (True, False)]
        record = await asyncio.to_thread(due.begin, runs)
        before = await heads.list()
        if before.own and before.own.shared:
            outcome = Outcome(problem="The head is shared, and one made from traffic would end that.")
        else:
            await copy_incumbent(self._store, due.tenant, before, workspace.incumbent)
            log.info("head training started", tenant=due.tenant)
            outcome = await self._run_child(due)
        if not (comparison := outcome.comparison):
            log.info("head not trained", tenant=due.tenant, cause=outcome.problem)
        elif comparison.is_better:
            replaces = before.own.version if before.own else None
            await heads.publish(workspace.candidate, generation=due.generation, replaces=replaces, from_traffic=True)
        if comparison:
            numbers = {key: value and round(value, 3) for key, value in msgspec.structs.asdict(comparison).items()}
            log.info("head trained", tenant=due.tenant, published=comparison.is_better, **numbers)
        await asyncio.to_thread(due.end, record, outcome.traffic_tokens or record.used_tokens)
        await asyncio.to_thread(workspace.clear)

    async def _run_child(self, due: Round) -> Outcome:
        settings = self._settings
        job = Job(
            model_path=str(self._model_path),
            weights_id=self._weights_id,
            data_dir=str(settings.data_path),
            folder=str(due.folder),
            settings=EngineSettings(**{each.name: getattr(settings, each.name) for each in fields(EngineSettings)}),
        )
        child = self._child = BackgroundProcess(round_child.__name__, msgspec.json.encode(job))
        try:
            while child.exit_code is None and self._generation_of(due.tenant) == due.generation:
                if self._is_idle():
                    child.resume()
                else:
                    child.pause()
                await asyncio.sleep(TOUCH_INTERVAL_S if child.is_paused else _WATCH_INTERVAL_S)
        finally:
            self._child = None
            output = await asyncio.to_thread(child.end)
        if self._generation_of(due.tenant) != due.generation:
            return Outcome(problem="The head was deleted, with its examples.")
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(output, type=Outcome)
        raise DraftmeshError(f"The training died with status {child.exit_code}, perhaps for lack of memory.")
