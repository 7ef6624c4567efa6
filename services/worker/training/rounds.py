"""When each tenant's head is next trained from its traffic. The record is on disk, so it outlasts a restart."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from draftmesh.services.worker.training.example_store import read_tally
from draftmesh.services.worker.training.examples import example_files
from draftmesh.shared.store.files import os_errors, replace_file

_GROWTH = 0.25
"""A round trains from scratch. Waiting for this share of new text keeps all rounds within five times the last."""
_RECORD = "round.json"


class RoundRecord(msgspec.Struct, frozen=True, kw_only=True):
    started: float = 0
    """The Unix time of the tenant's last turn."""
    seen_tokens: int = 0
    """The folder's tally when the last round chose its examples."""
    used_tokens: int = 0
    """How many tokens of traffic the last finished round had."""
    files: dict[str, int] = {}
    """While a round is unfinished: its files of examples, relative to the tenant's folder, and their sizes then."""


@dataclass(frozen=True)
class Round:
    """A training that is due."""

    tenant: str
    generation: str
    folder: Path
    """The folder of the tenant's traffic."""
    tally_tokens: int
    record: RoundRecord

    def begin(self, other_folders: Iterable[str]) -> RoundRecord:
        """Chooses the round's examples. An unfinished round keeps its own, since its checkpoint fits no others."""
        record, root = self.record, self.folder.parent
        with os_errors(f"read {root}"):
            if not record.files or not all((root / name).exists() for name in record.files):
                paths = [path for name in (*other_folders, self.folder.name) for path in example_files(root / name)]
                files = {str(path.relative_to(root)): path.stat().st_size for path in paths}
                record = msgspec.structs.replace(record, files=files, seen_tokens=self.tally_tokens)
        self._save(record := msgspec.structs.replace(record, started=time.time()))
        return record

    def end(self, record: RoundRecord, used_tokens: int) -> None:
        self._save(msgspec.structs.replace(record, files={}, used_tokens=used_tokens))

    def _save(self, record: RoundRecord) -> None:
        with os_errors(f"write to {self.folder}"):
            if self.folder.exists():
                replace_file(self.folder / _RECORD, msgspec.json.encode(record), durable=False)


def next_round(folders: Iterable[Path], generation_of: Callable[[str], str | None], least_tokens: int) -> Round | None:
    """Returns the round of the tenant who has waited longest, among those with enough new text."""
    due = []
    for folder in folders:
        if not (tally := read_tally(folder)) or (generation := generation_of(tally.tenant)) is None:
            continue
        record = read_record(folder)
        # A tally that was damaged has started again from zero.
        new_tokens = tally.tokens - (record.seen_tokens if record.seen_tokens <= tally.tokens else 0)
        is_current = folder.parent.name.endswith(f"-{generation}")
        if is_current and (record.files or new_tokens >= max(least_tokens, _GROWTH * record.used_tokens)):
            due.append(Round(tally.tenant, generation, folder, tally.tokens, record))
    return min(due, key=lambda each: each.record.started, default=None)


def read_record(folder: Path) -> RoundRecord:
    with suppress(OSError, ValueError):
        return msgspec.json.decode((folder / _RECORD).read_bytes(), type=RoundRecord)
    return RoundRecord()
