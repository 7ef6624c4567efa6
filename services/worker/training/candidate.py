"""Training a new head, and comparing it on held-out text with the one that it would replace."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
from threadpoolctl import threadpool_limits

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.draft.trained_head import TrainedHead
from draftmesh.services.worker.models.decoder import head_layers
from draftmesh.services.worker.models.families import read_config
from draftmesh.services.worker.models.signature import model_signature
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.training.evaluation import hit_rate
from draftmesh.services.worker.training.examples import Example
from draftmesh.services.worker.training.trainer import Progress, train_head
from draftmesh.shared.head_api import HeadList
from draftmesh.shared.head_file import HeadFile, HeadRecord, read_head, write_head
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.model_signature import ModelSignature
from draftmesh.shared.store.base import OPERATOR, Store
from draftmesh.shared.store.heads import TenantHeads


class Workspace:
    """The files of one training, beside its examples."""

    def __init__(self, folder: Path) -> None:
        self.checkpoint = folder / "checkpoint"
        self.candidate = folder / "candidate.head"
        self.incumbent = folder / "incumbent.head"
        """A copy of the head that the tenant drafts from now, if there is one."""

    def clear(self) -> None:
        for path in self.checkpoint, self.candidate, self.incumbent:
            path.unlink(missing_ok=True)


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    training_tokens: int
    held_out_tokens: int
    hit_rate: float
    incumbent_hit_rate: float | None
    """None if there is no head yet, or none that this model can draft from."""

    @property
    def is_better(self) -> bool:
        return self.hit_rate > (self.incumbent_hit_rate or 0)


def layers_of(files: ModelFiles) -> tuple[int, ...]:
    return head_layers(read_config(files.config))


def count_tokens(examples: Sequence[Example]) -> int:
    return sum(example.path_rows for example in examples)


async def copy_incumbent(store: Store, tenant: str, heads: HeadList, path: Path) -> None:
    """Copies the head that a tenant drafts from to `path`: its own, or else the one that the operator shares."""
    await asyncio.to_thread(path.unlink, missing_ok=True)
    if heads.data and not heads.data[0].damaged:
        await TenantHeads(store, heads.model, tenant if heads.own else OPERATOR).download(path)


def train_candidate(
    files: ModelFiles,
    settings: EngineSettings,
    training: Sequence[Example],
    held_out: Sequence[Example],
    workspace: Workspace,
    seconds: float | None = None,
    report: Callable[[Progress], None] = lambda _: None,
) -> tuple[TrainedHead, Comparison]:
    """Writes the workspace's candidate, going on from its checkpoint if that was made from the same examples."""
    signature, layers, tokens = model_signature(files), layers_of(files), count_tokens(training)
    incumbent = _incumbent_hit_rate(signature, layers, settings, held_out, workspace.incumbent)
    workspace.incumbent.unlink(missing_ok=True)  # It may be the operator's, whose deletion does not reach this folder.
    with threadpool_limits(settings.thread_count):
        arrays = train_head(files, training, checkpoint=workspace.checkpoint, seconds=seconds, report=report)
    record = HeadRecord(model=signature, hidden_layers=layers, training_tokens=tokens, hit_rate=0)
    head = TrainedHead(HeadFile(record, arrays), settings)
    rate = hit_rate(head, held_out)
    write_head(workspace.candidate, HeadFile(msgspec.structs.replace(record, hit_rate=rate), arrays))
    return head, Comparison(
        training_tokens=tokens, held_out_tokens=count_tokens(held_out), hit_rate=rate, incumbent_hit_rate=incumbent
    )


def _incumbent_hit_rate(
    model: ModelSignature, layers: tuple[int, ...], settings: EngineSettings, held_out: Sequence[Example], path: Path
) -> float | None:
    try:
        file = read_head(path, model)
        return hit_rate(TrainedHead(file, settings), held_out) if file.record.hidden_layers == layers else None
    except DraftmeshError:  # There is none, or it is one that a worker would refuse too.
        return None
