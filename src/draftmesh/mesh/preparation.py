"""What happens before a mesh starts its services: checks, downloads, corpora and the choice of ports."""

import asyncio
import os
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial

from draftmesh.errors import DraftmeshError
from draftmesh.mesh.console import MeshConsole
from draftmesh.mesh.corpora import publish_corpora
from draftmesh.mesh.settings import LOOPBACK, MeshSettings, backend_feeds, child_settings
from draftmesh.services.gateway.keys import load_keys
from draftmesh.services.gateway.request_log import open_private
from draftmesh.services.worker.draft.draft_model import open_draft_model
from draftmesh.services.worker.runners.gpus import devices_of
from draftmesh.services.worker.runners.select import require_servable
from draftmesh.shared.model_files import open_model
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.model_files.identity import weights_id
from draftmesh.shared.secret import MeshSecret
from draftmesh.shared.service import listen, refuse_exposure
from draftmesh.shared.settings import ListenSettings
from draftmesh.shared.store import open_store
from draftmesh.shared.store.base import CorpusKey


@dataclass(frozen=True, kw_only=True)
class Plan:
    services: list[tuple[str, ListenSettings]]
    """The command and the settings of each child process, the gateway first."""
    watchers: list[threading.Thread]
    """A thread, not yet started, for each corpus that --watch follows."""
    stored_corpora: list[CorpusKey]
    """The corpora of every model that were in the store before this start."""


def prepare(settings: MeshSettings, console: MeshConsole, stop_watching: threading.Event) -> Plan:
    """Blocks, perhaps for a whole download, and must be called outside an event loop."""
    backend_feeds(settings)  # Refuses a malformed --engine.
    if not settings.workers and not settings.engine:
        raise DraftmeshError("--workers 0 needs --engine, or nothing could generate.")
    if settings.train and not settings.workers:
        raise DraftmeshError("--train needs a worker, since an --engine gives no hidden states.")
    refuse_exposure(settings, has_keys=load_keys(settings) is not None)
    if settings.request_log:
        os.close(open_private(settings.request_log))
    # The quick checks come first, and the ports stay claimed through the slow steps.
    with ExitStack() as claims:
        addresses = [(settings.host, settings.port), *[(LOOPBACK, 0)] * (2 + 3 * settings.workers)]
        ports = [claims.enter_context(listen(*address)).getsockname()[1] for address in addresses]
        secret, stored = asyncio.run(_check_store(settings))
        check = partial(_require_usable, settings=settings) if settings.workers else None
        if settings.corpus:  # A corpus needs the tokenizer, and a GGUF holds that in its weights file.
            open_model(settings.model, check=check)
        watchers = publish_corpora(settings, stop_watching)
        files = open_model(settings.model, weights=settings.workers > 0, check=check)
        if settings.draft_model and settings.workers:
            settings = replace(settings, draft_model=str(open_draft_model(settings.draft_model, files, settings).path))
        console.announce(f"Loading {settings.model_name}." if settings.workers else "Waiting for a backend to answer.")
        weights = weights_id(files, settings.quantize, settings.data_path) if settings.workers else None
        tokenizer = files.tokenizer_fingerprint if settings.workers else None
        devices = devices_of(settings.workers, files, settings)
    settings = replace(settings, model=str(files.path), served_model_name=settings.model_name, mesh_secret=secret)
    services = child_settings(settings, *ports, weights=weights, tokenizer=tokenizer, devices=devices)
    return Plan(services=services, watchers=watchers, stored_corpora=stored)


def _require_usable(files: ModelFiles, settings: MeshSettings) -> None:
    """Runs before the model's weights are downloaded, so that a head which does not fit it is refused by then."""
    require_servable(files, settings)
    if settings.draft_model:
        open_draft_model(settings.draft_model, files, settings)


async def _check_store(settings: MeshSettings) -> tuple[str, list[CorpusKey]]:
    """Returns the mesh's secret and all corpora. Raises if the store is down, since the services would just wait."""
    secret = MeshSecret(settings)
    async with open_store(settings) as store:
        await store.workers(settings.model_name)
        with suppress(DraftmeshError):  # A full or read-only store cannot take a new secret.
            await secret.refresh(store)
        with suppress(DraftmeshError):  # Redis may not let this user scan.
            return secret.value, await store.every_key()
    return secret.value, []
