"""Keeping examples on disk, privately and under a cap.

Examples lie in TENANT/KIND-SUBJECT/, where TENANT is a tenant's training folder, which goes when its head is deleted.
The kind says what recorded them. The cap is over all folders of one kind, so `draftmesh train` and a running mesh
never remove each other's examples.
"""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec

from draftmesh.services.worker.training.examples import (
    ALIGNMENT,
    FORMAT,
    FULL,
    THINNED,
    Example,
    encode,
    example_files,
    read_file,
)
from draftmesh.shared.store.base import safe_id
from draftmesh.shared.store.files import lock_folder, os_errors, replace_file

Kind = Literal["traffic", "run"]

_FILES_AT_CAP = 32
"""A file is removed whole, so it takes only this share of the cap. A reader holds each file open."""
_LOCK_TIMEOUT_S = 5.0
_TALLY = "tally.json"
_private = partial(os.open, mode=0o600)


class Tally(msgspec.Struct, frozen=True):
    tenant: str
    tokens: int
    """How many accepted rows the folder has been given, including those that the cap has since removed."""


def folder_name(kind: Kind, weights_id: str, layers: tuple[int, ...], *, own_prompts: bool = False) -> str:
    """Names the folder for examples of these weights and layers. The model's own prompts have a separate one."""
    return f"{kind}-{'own-' * own_prompts}{safe_id(str(FORMAT), weights_id, str(layers))}"


def read_tally(folder: Path) -> Tally | None:
    with suppress(OSError, ValueError):
        return msgspec.json.decode((folder / _TALLY).read_bytes(), type=Tally)
    return None


class ExampleStore:
    """Appends examples to folders. Several processes may do so at once."""

    def __init__(self, kind: Kind, max_bytes: int) -> None:
        self._kind = kind
        self._max_bytes = max_bytes

    def add(self, folder: Path, tenant: str, examples: Iterable[Example]) -> None:
        """Blocks. A failure, such as a full disk, raises `DraftmeshError` and loses no earlier example."""
        model_folder, tokens = folder.parent.parent, 0
        with os_errors(f"keep examples in {folder}"), lock_folder(model_folder, _LOCK_TIMEOUT_S):
            folder.mkdir(mode=0o700, exist_ok=True)  # This fails if the tenant's folder has been deleted.
            try:
                for example in examples:
                    self._append(folder, encode(example))
                    tokens += example.path_rows
            finally:
                self._enforce_cap(model_folder)
            earlier = read_tally(folder)
            tally = Tally(tenant, tokens + (earlier.tokens if earlier else 0))
            replace_file(folder / _TALLY, msgspec.json.encode(tally), durable=False)

    def _append(self, folder: Path, record: bytes) -> None:
        path = next(reversed(example_files(folder)), None)
        if not path or path.suffix != FULL or path.stat().st_size + len(record) > self._max_bytes / _FILES_AT_CAP:
            path = folder / f"{time.time_ns():020}{FULL}"
        with open(path, "ab", opener=_private) as file:
            file.write(bytes(-file.tell() % ALIGNMENT))  # A full disk or a crash may have cut the last record short.
            file.write(record)

    def _enforce_cap(self, model_folder: Path) -> None:
        """Rejected nodes go first, the oldest first, and then whole files.

        A folder's newest file is not thinned, since every later example would then end up in a small file of its own.
        """
        sizes: dict[Path, int] = {}
        closed: list[Path] = []
        for folder in model_folder.glob(f"*/{self._kind}-*"):
            with suppress(OSError):  # A tenant's folder may be deleted at any time.
                own = {path: path.stat().st_size for path in example_files(folder)}
                sizes |= own
                closed += [path for path in list(own)[:-1] if path.suffix == FULL]
        excess = sum(sizes.values()) - self._max_bytes
        for path in sorted(closed, key=_start_time):
            if excess > 0:
                thinned = path.with_suffix(THINNED)
                sizes[thinned] = _thin(path, thinned)
                excess -= sizes.pop(path) - sizes[thinned]
        for path in sorted(sizes, key=_start_time):
            if excess > 0:
                path.unlink(missing_ok=True)
                excess -= sizes[path]


def _start_time(path: Path) -> str:
    """A file is named by the time of its first example."""
    return path.name


def _thin(path: Path, thinned: Path) -> int:
    """Replaces a file by one without its rejected nodes, and returns the new size. A full disk loses the rest."""
    examples, size_bytes = list(read_file(path)), 0
    path.unlink(missing_ok=True)
    with suppress(OSError), open(thinned, "xb", opener=_private) as file:
        for example in examples:
            size_bytes += file.write(encode(example.without_rejected()))
    return size_bytes
