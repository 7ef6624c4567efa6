"""The store as a folder, for the processes of one host. docs/reference/storage.md has the layout."""

import asyncio
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import structlog

from draftmesh.shared.store import base
from draftmesh.shared.store.base import Artifacts, CorpusKey, HeadManifest, Manifest, Pointer, Store, Stored, safe_id
from draftmesh.shared.store.files import (
    age_s,
    file_checksum,
    is_disk_full,
    lock_folder,
    os_errors,
    private_folder,
    replace_file,
    sync,
)
from draftmesh.shared.wire import WorkerInfo

Result = TypeVar("Result")

_LOCK_TIMEOUT_S = 10

log = structlog.get_logger()


class _FolderArtifacts(Artifacts[Stored]):
    def __init__(self, kind: type[Stored], root: Path, *subfolder: str) -> None:
        super().__init__(kind)
        self._root, self._subfolder = root, subfolder

    async def pointers(self, model_name: str) -> list[Pointer[Stored]]:
        return await self._run(lambda: list(filter(None, self._read_pointers(model_name).values())))

    async def update_flags(self, manifest: Stored, **flags: bool) -> Stored | None:
        return await self._run(lambda: self._update_flags(manifest, flags))

    async def every_key(self) -> list[CorpusKey]:
        pattern = "/".join(["*", *self._subfolder, "pointers", "*.json"])
        pointers = await self._run(lambda: list(map(self._read_pointer, self._root.glob(pattern))))
        return sorted(pointer.key for pointer in pointers if pointer and pointer.manifest)

    async def publish(self, manifest: Stored, snapshot: Path, *, replaces: str | None, generation: str = "") -> None:
        await self._run(lambda: self._publish(manifest, snapshot, replaces, generation))

    async def delete(self, key: CorpusKey, *, only: str | None = None, generation: str = "") -> bool:
        return await self._run(lambda: self._delete(key, only, generation))

    async def restore_tombstone(self, tombstone: Pointer[Stored]) -> None:
        await self._run(lambda: self._restore_tombstone(tombstone))

    async def _download(self, manifest: Stored, destination: Path) -> bool:
        try:
            await asyncio.to_thread(shutil.copyfile, self._snapshot_file(manifest), destination)
        except FileNotFoundError:
            return False
        return True

    async def _checksum(self, manifest: Stored) -> str | None:
        try:
            return await asyncio.to_thread(file_checksum, self._snapshot_file(manifest))
        except OSError:
            return None

    async def _run(self, operation: Callable[[], Result]) -> Result:
        def checked() -> Result:
            with suppress(OSError):  # A read does not need the folder, and a write reports its own error.
                private_folder(self._root)
            with suppress(FileNotFoundError):
                base.check_layout((self._root / "layout").read_bytes(), str(self._root))
            return operation()

        with os_errors(f"use the store at {self._root}"):
            return await asyncio.to_thread(checked)

    def _folder(self, model_name: str) -> Path:
        return self._root.joinpath(safe_id(model_name), *self._subfolder)

    def _snapshot_file(self, manifest: Stored) -> Path:
        return self._folder(manifest.key.model_name) / "snapshots" / manifest.version

    def _pointer_file(self, key: CorpusKey) -> Path:
        return self._folder(key.model_name) / "pointers" / f"{key.id}.json"

    def _read_pointers(self, model_name: str) -> dict[str, Pointer[Stored] | None]:
        """Returns the pointers by `CorpusKey.id`, with None for a damaged one."""
        paths = self._folder(model_name).glob("pointers/*.json")
        return {path.stem: self._read_pointer(path) for path in paths}

    def _read_pointer(self, path: Path) -> Pointer[Stored] | None:
        return self._decode_pointer(path.read_bytes(), path.stem, str(path))

    def _current(self, key: CorpusKey) -> Stored | None:
        pointer = self._read_pointers(key.model_name).get(key.id)
        return pointer.manifest if pointer else None

    def _publish(self, manifest: Stored, snapshot: Path, replaces: str | None, generation: str) -> None:
        key, final = manifest.key, self._snapshot_file(manifest)
        staged = final.with_suffix(f".{os.urandom(4).hex()}.staged")  # Several workers may restore one version.
        replace_file(self._root / "layout", b"%d\n" % base.LAYOUT, durable=True)
        final.parent.mkdir(parents=True, exist_ok=True)
        try:
            # The copy is made outside the lock, so that a slow or frozen publisher blocks nobody.
            staged.touch(0o600)
            shutil.copyfile(snapshot, staged)
            sync(staged)
            with lock_folder(self._folder(key.model_name), _LOCK_TIMEOUT_S):
                pointer = self._read_pointers(key.model_name).get(key.id)
                current = pointer and pointer.manifest and pointer.manifest.version
                if current not in (replaces, manifest.version) and (pointer or replaces != manifest.version):
                    raise manifest.lost_race()
                if pointer and pointer.generation != generation:
                    raise manifest.lost_race()
                if key.name == base.LEARNED and not pointer and self._pointer_file(key).exists():
                    self._keep_orphans(manifest)
                staged.replace(final)
                sync(final.parent)
                self._write_pointer(Pointer(key, manifest, generation))
        finally:
            staged.unlink(missing_ok=True)

    def _keep_orphans(self, manifest: Stored) -> None:
        """Moves the snapshots that no pointer names to `orphans/`, before a damaged pointer is overwritten.

        One of them may be that pointer's snapshot, which `_write_pointer` would otherwise delete.
        """
        folder = self._folder(manifest.key.model_name)
        pointers = self._read_pointers(manifest.key.model_name).values()
        named = {manifest.version, *(each.manifest.version for each in pointers if each and each.manifest)}
        for path in folder.glob("snapshots/*"):
            if not path.suffix and path.name not in named:
                kept = path.rename(private_folder(folder / "orphans") / path.name)
                log.warning("keeping the snapshot of a damaged pointer", path=str(kept))

    def _update_flags(self, manifest: Stored, flags: dict[str, bool]) -> Stored | None:
        with lock_folder(self._folder(manifest.key.model_name), _LOCK_TIMEOUT_S):
            pointer = self._read_pointers(manifest.key.model_name).get(manifest.key.id)
            if not (pointer and (current := pointer.manifest) and current.version == manifest.version):
                return None
            if (amended := msgspec.structs.replace(current, **flags)) != current:
                self._write_pointer(Pointer(manifest.key, amended, pointer.generation))
            return amended

    def _delete(self, key: CorpusKey, only: str | None, generation: str) -> bool:
        with lock_folder(self._folder(key.model_name), _LOCK_TIMEOUT_S):
            pointer = self._read_pointers(key.model_name).get(key.id, Pointer(key, None))
            existed = pointer is None or pointer.manifest is not None  # A damaged pointer may have named a version.
            if only and not ((current := self._current(key)) and current.version == only):
                return False
            if existed or generation:
                self._write_pointer(Pointer(key, None, generation))
            return existed

    def _restore_tombstone(self, tombstone: Pointer[Stored]) -> None:
        key = tombstone.key
        with lock_folder(self._folder(key.model_name), _LOCK_TIMEOUT_S):
            if not self._read_pointers(key.model_name).get(key.id):
                self._write_pointer(tombstone)

    def _write_pointer(self, pointer: Pointer[Stored]) -> None:
        """Writes a pointer, and deletes the replaced snapshot and any files that killed publishers left behind.

        The caller holds the model's lock.
        """
        key, record = pointer.key, base.encode_pointer(pointer)
        old = self._current(key)
        try:
            replace_file(self._pointer_file(key), record, durable=True)
        except OSError as error:
            if not (is_disk_full(error) and self._pointer_file(key).exists()):
                raise
            # Overwrite in place, which needs no new space, so that an artifact can be deleted from a full disk.
            with self._pointer_file(key).open("r+b") as file:
                file.write(record)
                file.truncate()
        pointers = self._read_pointers(key.model_name).values()
        current = {each.manifest.version for each in pointers if each and each.manifest}
        for path in self._folder(key.model_name).glob("snapshots/*"):
            with suppress(FileNotFoundError):  # A publisher may have just removed its staged file.
                if path.suffix == ".staged":
                    in_use = age_s(path) < base.STAGING_TTL_S
                else:  # While any pointer is damaged, an unknown snapshot may be that pointer's.
                    in_use = path.name in current or (None in pointers and path.name != (old and old.version))
                if not in_use:
                    path.unlink()


class FolderStore(_FolderArtifacts[Manifest], Store):
    def __init__(self, root: Path) -> None:
        super().__init__(Manifest, root)
        self.heads = _FolderArtifacts(HeadManifest, root, "heads")

    async def secret(self, offered: str) -> str:
        return await self._run(lambda: self._read_secret() or self._offer_secret(offered))

    async def replace_secret(self, secret: str) -> None:
        def replace() -> None:
            with lock_folder(self._root, _LOCK_TIMEOUT_S):
                replace_file(self._root / "secret", secret.encode(), durable=True)

        await self._run(replace)

    async def heartbeat(self, info: WorkerInfo) -> None:
        await self._run(lambda: replace_file(self._worker_file(info), msgspec.json.encode(info), durable=False))

    async def leave(self, info: WorkerInfo) -> None:
        # The file is backdated and not deleted, since a full disk might not let a restarted worker create it again.
        def age() -> None:
            with suppress(FileNotFoundError):
                os.utime(self._worker_file(info), (time.time() - base.HEARTBEAT_TTL_S,) * 2)

        await self._run(age)

    async def workers(self, model_name: str) -> list[WorkerInfo]:
        return sorted(await self._run(lambda: self._live_workers(model_name)), key=lambda info: info.url)

    async def every_worker(self) -> list[WorkerInfo]:
        return sorted(await self._run(self._every_live_worker), key=lambda info: info.url)

    async def last_worker_urls(self, model_name: str) -> list[str]:
        return await self._run(lambda: sorted(info.url for info, _ in self._read_workers(model_name)))

    async def aclose(self) -> None:
        """No file stays open between operations."""

    def _worker_file(self, info: WorkerInfo) -> Path:
        return self._folder(info.model_name) / "workers" / f"{safe_id(info.url)}.json"

    def _read_secret(self) -> str | None:
        try:
            return base.read_secret((self._root / "secret").read_bytes())
        except FileNotFoundError:
            return None

    def _offer_secret(self, offered: str) -> str:
        with lock_folder(self._root, _LOCK_TIMEOUT_S):
            if stored := self._read_secret():
                return stored
            replace_file(self._root / "secret", offered.encode(), durable=True)
            return offered

    def _read_workers(self, model_name: str) -> list[tuple[WorkerInfo, float]]:
        """Returns each worker's record, with the seconds since its last heartbeat."""
        found = []
        for path in self._folder(model_name).glob("workers/*.json"):
            with suppress(FileNotFoundError):
                if info := self._decode(path.read_bytes(), WorkerInfo, str(path)):
                    found.append((info, abs(age_s(path))))  # A clock that was set back must not revive a dead worker.
        return found

    def _every_live_worker(self) -> list[WorkerInfo]:
        live = []
        for path in self._root.glob("*/workers/*.json"):
            with suppress(FileNotFoundError):
                if abs(age_s(path)) < base.HEARTBEAT_TTL_S:
                    live.append(self._decode(path.read_bytes(), WorkerInfo, str(path)))
        return list(filter(None, live))

    def _live_workers(self, model_name: str) -> list[WorkerInfo]:
        found = self._read_workers(model_name)
        live = [info for info, silent_s in found if silent_s < base.HEARTBEAT_TTL_S]
        for info, silent_s in found:
            if live and silent_s > base.FORGET_WORKER_S:
                with suppress(OSError):
                    self._worker_file(info).unlink()
        return live
