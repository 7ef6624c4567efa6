"""The worker's application, which depends on what its model is for. `shared.wire` has the protocol."""

import sys
from dataclasses import replace

import structlog
from aiohttp import web

from draftmesh.services.worker.base import BaseWorker
from draftmesh.services.worker.draft.draft_model import open_draft_model
from draftmesh.services.worker.footprint import footprint_of
from draftmesh.services.worker.runners.select import open_servable_model
from draftmesh.services.worker.settings import WorkerSettings
from draftmesh.shared.memory import GIB, memory_budget
from draftmesh.shared.model_files.base import ModelFiles

# Threads take the GIL for a moment at a time: the event loop for every socket event, and those that pack weights
# between matrices. At the default 5 ms, a busy thread starves them.
_SWITCH_INTERVAL_S = 0.0002

log = structlog.get_logger()


def create_app(settings: WorkerSettings) -> web.Application:
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    return load_worker(settings).application()


def load_worker(settings: WorkerSettings) -> BaseWorker:
    """Each kind of worker is imported on demand, so that none pays for the other's libraries."""
    files = open_servable_model(settings.model, settings)
    if not settings.planned_cache_gb:
        settings = _within_budget(files, settings)
    if files.task != "generate":
        from draftmesh.services.worker.embedding.app import EmbeddingWorker

        return EmbeddingWorker(files, settings)
    from draftmesh.services.worker.generating import GeneratingWorker

    return GeneratingWorker(files, settings)


def _within_budget(files: ModelFiles, settings: WorkerSettings) -> WorkerSettings:
    """Sizes the cache of a worker that `up` has made no plan for, or refuses a model that can never fit."""
    draft = None
    if settings.draft_model and files.task == "generate":
        draft = open_draft_model(settings.draft_model, files, settings)
        settings = replace(settings, draft_model=str(draft.path))
    budget = memory_budget(settings.memory_gb)
    plan = footprint_of(files, settings, draft).plan(budget, settings.model_name)
    sizes = {"budget_gb": budget.target_bytes, "planned_gb": plan.total_bytes, "cache_gb": plan.cache_bytes}
    log.info("memory planned", **{name: round(size / GIB, 2) for name, size in sizes.items()})
    return plan.applied_to(settings)
