"""Fetching and checking models, and planning their memory. `survey.py` runs this module as a child process."""

import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.mesh.lifeline import follow_parent
from draftmesh.mesh.lineup import Entry
from draftmesh.mesh.settings import MeshSettings
from draftmesh.mesh.shares import Claim, share_alone, shares_together
from draftmesh.mesh.survey import Findings, Job, Surveyed, encode, from_text, models_budget
from draftmesh.services.gateway.prompt.template import ChatTemplate
from draftmesh.services.worker.draft.draft_model import open_draft_model
from draftmesh.services.worker.footprint import footprint_of
from draftmesh.services.worker.runners.gpus import devices_of
from draftmesh.services.worker.runners.select import require_runnable, require_servable
from draftmesh.shared.launcher_api import Offer
from draftmesh.shared.model_files import open_model
from draftmesh.shared.model_files.base import ModelFiles


@dataclass(frozen=True)
class Opened:
    files: ModelFiles
    settings: MeshSettings
    claim: Claim | None
    """None for a model that has only external backends."""


def fetch(entry: Entry, *, weights: bool = True) -> ModelFiles:
    """Downloads the model if need be, but no weights for one that would be refused."""
    settings = entry.settings
    check = partial(_require_usable, entry) if settings.workers else None
    files = open_model(
        settings.model, weights=weights and settings.workers > 0, check=check, chat_template=settings.chat_template
    )
    entry.settings_for(files.task)
    return files


def _require_usable(entry: Entry, files: ModelFiles) -> None:
    settings = entry.settings_for(files.task)
    require_servable(files, settings)
    if settings.draft_model:
        open_draft_model(settings.draft_model, files, settings)


def opened(entry: Entry, files: ModelFiles) -> Opened:
    # The paths are absolute, or a worker would take one whose files have gone for an id on the hub, and download that.
    settings = replace(entry.settings_for(files.task), model=str(files.path.absolute()))
    if files.task == "generate":
        ChatTemplate(files)  # This refuses a template or a Modelfile that the gateway would refuse at each request.
    if settings.chat_template:
        settings = replace(settings, chat_template=str(Path(settings.chat_template).expanduser().absolute()))
    if not settings.workers:
        return Opened(files, settings, None)
    draft = open_draft_model(settings.draft_model, files, settings) if settings.draft_model else None
    settings = replace(settings, draft_model=str(draft.path.absolute()) if draft else None)
    if settings.max_model_len and "max_model_len" not in entry.own:
        settings = replace(settings, max_model_len=min(settings.max_model_len, _own_limit(files, settings)))
    return Opened(files, settings, Claim(footprint_of(files, settings, draft), settings.workers))


def _own_limit(files: ModelFiles, settings: MeshSettings) -> int:
    """The model's longest context, to which a --max-model-len for all models is lowered."""
    on_cpu = footprint_of(files, replace(settings, max_model_len=None, device="cpu"))
    return on_cpu.cache.model_limit if on_cpu.cache else on_cpu.fixed_context or 0


def planned(model: Opened, share_bytes: int) -> Surveyed:
    """Raises if the model can never fit."""
    unplanned = _unplanned(model)
    if not model.claim:
        return unplanned
    settings = model.settings
    plan = model.claim.plan(models_budget(settings), share_bytes, settings.model_name)
    devices = devices_of(settings.workers, model.files, settings)
    gpus = {"cuda:0" if device in (None, "cuda") else str(device) for device in devices}
    figures = {"context": plan.context or settings.max_model_len, "memory_bytes": settings.workers * plan.total_bytes}
    return Surveyed(
        settings=plan.applied_to(settings),
        offer=msgspec.structs.replace(unplanned.offer, **figures),
        devices=devices,
        gpus=sorted(gpus) if model.claim.footprint.on_gpu else [],
    )


def _unplanned(model: Opened) -> Surveyed:
    settings, files = model.settings, model.files
    stats = [path.stat() for path in files.weight_paths if path.is_file()] if model.claim else []
    offer = Offer(
        name=settings.model_name,
        path=settings.model,
        task=files.task,
        chat_template=settings.chat_template,
        engine=settings.engine,
        file_bytes=sum(stat.st_size for stat in stats),
        modified=max(stat.st_mtime for stat in stats or [files.path.stat()]),
        stays=not model.claim,
    )
    return Surveyed(settings=settings, offer=offer, devices=[], gpus=[])


def survey_named(entries: Sequence[Entry]) -> Findings:
    budget, models = models_budget(entries[0].settings), []
    for entry in entries:
        try:
            files = fetch(entry)
            if entry.settings.workers:  # A worker would find these faults only at the first request.
                require_servable(files, entry.settings_for(files.task))
            models.append(model := opened(entry, files))
            if model.claim:
                model.claim.plan(budget, 0, "It")
        except DraftmeshError as error:
            raise DraftmeshError(f"{entry.name}: {error}") from None
    shares = iter(shares_together([model.claim for model in models if model.claim], budget))
    return Findings([planned(model, next(shares) if model.claim else 0) for model in models])


def survey_pulled(entries: Sequence[Entry]) -> Findings:
    findings = Findings()
    for entry in entries:
        try:
            files = open_model(entry.settings.model, weights=True, allow_head=True)
            if files.head_kind:
                continue
            require_runnable(files, entry.settings_for(files.task))
            model = opened(entry, files)
        except Exception as error:  # Whatever is wrong with one model's files must not keep the others from serving.
            findings.skipped[entry.name] = str(error) if isinstance(error, DraftmeshError) else repr(error)
            continue
        assert model.claim
        try:
            findings.models.append(planned(model, share_alone(model.claim, models_budget(entry.settings))))
        except DraftmeshError as error:
            findings.models.append(replace(_unplanned(model), refusal=str(error)))
    return findings


def _main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches the parent too, and needs no traceback from here.
    job = msgspec.json.decode(sys.stdin.buffer.readline(), type=Job, dec_hook=from_text)
    follow_parent()
    result = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must stay out of the result.
    try:
        findings = (survey_pulled if job.are_pulled else survey_named)(job.entries)
    except DraftmeshError as error:
        findings = Findings(error=str(error))
    sys.stdout.flush()
    with result:
        result.write(encode(findings))


if __name__ == "__main__":
    _main()
