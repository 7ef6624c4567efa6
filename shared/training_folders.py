"""The private folders that hold what is kept to train each tenant's head, until that head is deleted.

A folder's name holds the generation of the head in which it was filled. Deleting the head begins a new generation in
the store, so every host can tell which folders must go, however long it was down.

A generation is a random id in the head's pointer. Each deletion renews it, even if there is no head, and later versions
keep it. A publisher names the generation in which it began, and is refused if that has passed. The folders are
`training/MODEL/TENANT-GENERATION/` under --data-dir. Each worker deletes those of other generations, at its start and
twice a second.

Running workers restore a generation that the store has lost. If none is running, the generation starts over as empty:
a host that missed a tenant's first deletion then keeps that tenant's folder, and all later generations' go.
"""

import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from draftmesh.errors import DraftmeshError
from draftmesh.shared.store.base import GENERATION_PATTERN, safe_id
from draftmesh.shared.store.files import os_errors, private_folder
from draftmesh.shared.store.heads import head_key

TRAINING_FOLDER = "training"


class TrainingFolders:
    def __init__(self, data_path: Path, model_name: str) -> None:
        self._model_name = model_name
        self._root = data_path / TRAINING_FOLDER / safe_id(model_name)

    @classmethod
    def for_server(cls, data_path: Path, url: str, api_key: str | None, model_name: str) -> "TrainingFolders":
        """The folders of `train --url`, kept apart because a server has generations of its own.

        The key stands for the tenant, so the folder is opened as the operator's.
        """
        return cls(data_path, f"server {url} {api_key} {model_name}")

    def open(self, tenant: str, generation: str) -> Path:
        """Returns the tenant's folder, which is created if need be. It may be deleted at any time."""
        if not re.match(GENERATION_PATTERN, generation):
            raise DraftmeshError(f"{generation[:40]!r} is not the id of a generation.")
        with os_errors(f"write to {self._root}"):
            private_folder(self._root.parent)
            return private_folder(self._root / f"{self._owner(tenant)}-{generation}")

    def existing(self) -> list[Path]:
        """Lists the folders. List them before asking the store, or one of a newer generation may look stale."""
        with os_errors(f"read {self._root}"), suppress(FileNotFoundError):
            return [path for path in self._root.iterdir() if re.fullmatch(r"[0-9a-f]{32}-[0-9a-f]*", path.name)]
        return []

    def sweep(self, folders: Iterable[Path], generation_of: Callable[[str], str]) -> None:
        """Deletes those of `folders` that are stale. `generation_of` takes the id of a head's key."""
        stale = [path for path in folders if path.name[33:] != generation_of(path.name[:32])]
        for path in stale:
            shutil.rmtree(path, ignore_errors=True)  # The host's other workers delete the same files.
        if left := [path for path in stale if path.exists()]:
            raise DraftmeshError(f"Cannot delete all of {left[0]}, which was kept for a deleted head.", status=503)

    def sweep_tenant(self, tenant: str, generation: str) -> None:
        """Deletes the tenant's folders of all other generations."""
        self.sweep([path for path in self.existing() if path.name[:32] == self._owner(tenant)], lambda _: generation)

    def _owner(self, tenant: str) -> str:
        return head_key(self._model_name, tenant).id
