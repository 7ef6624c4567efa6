"""What a mesh has to know of a model before it loads it, and the child process that finds it out.

Tokenizers, headers and perhaps torch take hundreds of megabytes, which a mesh with nothing loaded should not keep.
"""

import os
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.mesh.lifeline import LIFELINE
from draftmesh.mesh.lineup import Entry
from draftmesh.mesh.settings import MeshSettings
from draftmesh.shared.launcher_api import Offer
from draftmesh.shared.memory import MemoryBudget, memory_budget

MEMORY = "memory"
_WHOLE_GPU = 1 << 20
_SERVICES_BYTES = 250_000_000


@dataclass(frozen=True, kw_only=True)
class Surveyed:
    settings: MeshSettings
    """The model's own, with the paths of its files and the size of its cache. They never cause a download."""
    offer: Offer
    devices: list[str | None]
    """The --device of each worker."""
    gpus: list[str]
    """The GPUs that the model takes."""
    refusal: str | None = None
    """Why a pulled model can never be loaded."""

    def needs(self, capacity: Counter[str]) -> Counter[str]:
        """A model that exceeds the budget's target runs alone, as does one that takes all of a GPU's free memory."""
        gpus = dict.fromkeys(self.gpus, 1 if self.settings.kv_cache_gb else _WHOLE_GPU)
        return Counter({MEMORY: min(self.offer.memory_bytes, capacity[MEMORY]), **gpus})


class Job(msgspec.Struct, frozen=True):
    entries: Sequence[Entry]
    are_pulled: bool


class Findings(msgspec.Struct, frozen=True):
    models: list[Surveyed] = []
    skipped: dict[str, str] = {}
    """The pulled models that cannot be served, with the reasons."""
    error: str | None = None


def models_budget(settings: MeshSettings) -> MemoryBudget:
    """Without --memory-gb, the mesh's other processes are taken out of the machine's or the cgroup's memory first."""
    budget = memory_budget(settings.memory_gb)
    if settings.memory_gb:
        return budget
    target, limit = (max(1, size - _SERVICES_BYTES) for size in (budget.target_bytes, budget.limit_bytes))
    return replace(budget, target_bytes=target, limit_bytes=limit)


def capacity_for(models: Sequence[Surveyed], budget: MemoryBudget) -> Counter[str]:
    return Counter({MEMORY: budget.target_bytes} | {gpu: _WHOLE_GPU for model in models for gpu in model.gpus})


def survey(entries: Sequence[Entry], *, are_pulled: bool) -> Findings:
    """Blocks. Named models are downloaded, and any fault in one is raised; pulled ones are only read."""
    if not entries:
        return Findings()
    command = [sys.executable, "-P", "-m", "draftmesh.mesh.surveyor"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | {LIFELINE: "1"}) as child:
        assert child.stdin
        assert child.stdout
        try:
            child.stdin.write(encode(Job(entries, are_pulled)) + b"\n")
            child.stdin.flush()
            output = child.stdout.read()
        finally:
            child.kill()
    if not output:
        raise DraftmeshError("The process that reads the models' files ended without a result.")
    findings = msgspec.json.decode(output, type=Findings, dec_hook=from_text)
    if findings.error:
        raise DraftmeshError(findings.error)
    return findings


def encode(message: Job | Findings) -> bytes:
    return msgspec.json.encode(message, enc_hook=str)


def from_text(kind: type, text: str) -> object:
    """Decodes the paths in settings."""
    return kind(text)
