"""The store as a folder, for the processes of one host. docs/store.md has the layout."""

import asyncio
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from draftmesh.shared.store import base
from draftmesh.shared.store.base import CorpusKey, Manifest, Pointer, Store, safe_id
from draftmesh.shared.store.files import age_s, lock_folder, os_errors, replace_file, sync
from draftmesh.shared.wire import WorkerInfo

Result = TypeVar("Result")

_LOCK_TIMEOUT_S = 10
_FORGET_WORKER_S = 3600


class FolderStore(Store):
    def __init__(self, root: Path) -> None:
        self._root = root

    async def heartbeat(self, info: WorkerInfo) -> None:
        await self._run(lambda: replace_file(self._worker_file(info), msgspec.json.encode(info), durable=False))

    async def leave(self, info: WorkerInfo) -> None:
        await self._run(lambda: self._worker_file(info).unlink(missing_ok=True))

    async def workers(self, model_name: str) -> list[WorkerInfo]:
        return sorted(await self._run(lambda: self._live_workers(model_name)), key=lambda info: info.url)

    async def pointers(self, model_name: str) -> list[Pointer]:
        return await self._run(lambda: self._read_pointers(model_name))

    async def publish(self, manifest: Manifest, snapshot: Path, *, replaces: str | None) -> None:
        await self._run(lambda: self._publish(manifest, snapshot, replaces))

    async def delete(self, key: CorpusKey) -> bool:
        return await self._run(lambda: self._delete(key))

    async def aclose(self) -> None:
        """No file stays open between operations."""

    async def _download(self, manifest: Manifest, destination: Path) -> bool:
        try:
            await asyncio.to_thread(shutil.copyfile, self._snapshot_file(manifest), destination)
        except FileNotFoundError:
            return False
        return True

    async def _run(self, operation: Callable[[], Result]) -> Result:
        def checked() -> Result:
            with suppress(FileNotFoundError):
                base.check_layout((self._root / "layout").read_bytes(), str(self._root))
            return operation()

        with os_errors(f"use the store at {self._root}"):
            return await asyncio.to_thread(checked)

    def _folder(self, model_name: str) -> Path:
        return self._root / safe_id(model_name)

    def _worker_file(self, info: WorkerInfo) -> Path:
        return self._folder(info.model_name) / "workers" / f"{safe_id(info.url)}.json"

    def _snapshot_file(self, manifest: Manifest) -> Path:
        return self._folder(manifest.key.model_name) / "snapshots" / manifest.version

    def _live_workers(self, model_name: str) -> list[WorkerInfo]:
        live = []
        for path in self._folder(model_name).glob("workers/*.json"):
            with suppress(FileNotFoundError):  # The worker has just left.
                silent_s = abs(age_s(path))  # A clock that was set back must not revive a dead worker.
                if silent_s < base.HEARTBEAT_TTL_S:
                    live.append(base.decode_record(path.read_bytes(), WorkerInfo, str(path)))
                elif silent_s > _FORGET_WORKER_S:
                    path.unlink()
        return live

    def _read_pointers(self, model_name: str) -> list[Pointer]:
        paths = self._folder(model_name).glob("pointers/*.json")
        return [base.decode_record(path.read_bytes(), Pointer, str(path)) for path in paths]

    def _current_versions(self, model_name: str) -> dict[CorpusKey, str]:
        return {p.key: p.manifest.version for p in self._read_pointers(model_name) if p.manifest}

    def _publish(self, manifest: Manifest, snapshot: Path, replaces: str | None) -> None:
        key, final = manifest.key, self._snapshot_file(manifest)
        staged = final.with_suffix(".staged")
        replace_file(self._root / "layout", b"%d\n" % base.LAYOUT, durable=True)
        final.parent.mkdir(parents=True, exist_ok=True)
        try:
            # Copied outside the lock, so that a slow or frozen publisher holds up nobody.
            shutil.copyfile(snapshot, staged)
            sync(staged)
            with lock_folder(self._folder(key.model_name), _LOCK_TIMEOUT_S):
                if self._current_versions(key.model_name).get(key) not in (replaces, manifest.version):
                    raise base.lost_race(key)
                staged.replace(final)
                sync(final.parent)
                self._move_pointer(Pointer(key, manifest))
        finally:
            staged.unlink(missing_ok=True)

    def _delete(self, key: CorpusKey) -> bool:
        with lock_folder(self._folder(key.model_name), _LOCK_TIMEOUT_S):
            if key not in self._current_versions(key.model_name):
                return False
            self._move_pointer(Pointer(key, None))
            return True

    def _move_pointer(self, pointer: Pointer) -> None:
        """Under the lock. Also removes the replaced snapshot, and whatever killed publishers left behind."""
        folder = self._folder(pointer.key.model_name)
        replace_file(folder / "pointers" / f"{pointer.key.id}.json", msgspec.json.encode(pointer), durable=True)
        current = set(self._current_versions(pointer.key.model_name).values())
        for path in folder.glob("snapshots/*"):
            with suppress(FileNotFoundError):  # Its publisher has just given up.
                in_use = age_s(path) < base.STAGING_TTL_S if path.suffix == ".staged" else path.name in current
                if not in_use:
                    path.unlink()
