"""What happens before a mesh starts its services: checks, downloads, corpora and the choice of ports."""

import asyncio
import os
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.mesh.console import MeshConsole
from draftmesh.mesh.corpora import publish_corpora
from draftmesh.mesh.lineup import Entry
from draftmesh.mesh.pulled import PulledModels
from draftmesh.mesh.settings import (
    LOOPBACK,
    MeshSettings,
    backend_feeds,
    child_settings,
    common_services,
    loopback_url,
)
from draftmesh.mesh.survey import Surveyed, models_budget, survey
from draftmesh.services.gateway.keys import load_keys
from draftmesh.services.gateway.request_log import open_private
from draftmesh.shared.secret import MeshSecret
from draftmesh.shared.service import listen, refuse_exposure
from draftmesh.shared.settings import ListenSettings
from draftmesh.shared.store import open_store
from draftmesh.shared.store.base import CorpusKey, Manifest


@dataclass(kw_only=True)
class Plan:
    addresses: list[tuple[str, int]]
    """Every host and port that was chosen for the launcher or a child."""
    launcher_port: int
    secret: str
    stored_corpora: list[CorpusKey]
    """The corpora of every model that were in the store before this start."""
    corpora: list[Manifest] = field(default_factory=list)
    """The corpora of every model that workers draft from, with those of --corpus."""
    services: list[tuple[str, ListenSettings]] = field(default_factory=list)
    """The command and the settings of each child process that runs from the start, the gateway first."""
    models: list[Surveyed] = field(default_factory=list)
    """The named models."""
    pulled: PulledModels | None = None
    """Set if no model is named."""
    watchers: list[threading.Thread] = field(default_factory=list)
    """A thread, not yet started, for each corpus of a named model that --watch follows."""


def prepare(settings: MeshSettings, entries: list[Entry], console: MeshConsole, stop_watching: threading.Event) -> Plan:
    """Blocks, perhaps for a whole download, and must be called outside an event loop."""
    refuse_exposure(settings, has_keys=load_keys(settings) is not None)
    if settings.request_log:
        os.close(open_private(settings.request_log))
    stays = len(entries) == 1 and entries[0].settings.idle_unload_s is None
    # The quick checks come first, and the ports stay claimed through the slow steps.
    with ExitStack() as claims:
        worker_ports = 3 * entries[0].settings.workers if stays else 0
        addresses = [(settings.host, settings.port), *[(LOOPBACK, 0)] * (3 + worker_ports)]
        *ports, launcher_port = (claims.enter_context(listen(*address)).getsockname()[1] for address in addresses)
        secret, stored = asyncio.run(_check_store(settings))
        chosen = [(host, port) for (host, _), port in zip(addresses, [*ports, launcher_port], strict=True)]
        plan = Plan(addresses=chosen, launcher_port=launcher_port, secret=secret, stored_corpora=stored)
        entries = [replace(entry, settings=replace(entry.settings, mesh_secret=secret)) for entry in entries]
        if stays:
            _plan_single(plan, entries[0], ports, console, stop_watching)
        else:
            _plan_on_demand(plan, replace(settings, mesh_secret=secret), entries, ports, console, stop_watching)
        names = {key.model_name for key in stored} | {model.offer.name for model in plan.models}
        plan.corpora = asyncio.run(_active_corpora(settings, names))
    return plan


def _plan_single(
    plan: Plan, entry: Entry, ports: list[int], console: MeshConsole, stop_watching: threading.Event
) -> None:
    # A mesh that loads its models on demand is spared the memory of these imports.
    from draftmesh.mesh.surveyor import fetch, opened, planned
    from draftmesh.shared.model_files.identity import weights_id

    settings = entry.settings
    if settings.corpus:  # A corpus needs the tokenizer, and a GGUF holds that in its weights file.
        fetch(entry, weights=False)
    plan.watchers = publish_corpora(settings, stop_watching)
    files = fetch(entry)
    model = planned(opened(entry, files), models_budget(settings).target_bytes)
    console.announce(f"Loading {entry.name}." if settings.workers else "Waiting for a backend to answer.")
    weights = weights_id(files, settings.quantize, settings.data_path) if settings.workers else None
    plan.models = [replace(model, offer=msgspec.structs.replace(model.offer, stays=True, weights_id=weights))]
    plan.services = child_settings(
        model.settings,
        *ports,
        weights=weights,
        tokenizer=files.tokenizer_fingerprint if settings.workers else None,
        devices=model.devices,
        launcher_url=loopback_url(plan.launcher_port),
    )


def _plan_on_demand(
    plan: Plan,
    settings: MeshSettings,
    entries: list[Entry],
    ports: list[int],
    console: MeshConsole,
    stop_watching: threading.Event,
) -> None:
    plan.models = survey(entries, are_pulled=False).models
    for model in plan.models:
        plan.watchers += publish_corpora(model.settings, stop_watching)
    if not entries:
        plan.pulled = PulledModels(settings, console)
        plan.pulled.scan()
    each_model = [model.settings for model in plan.models] or [settings]
    gateway_port, ingest_port, kv_index_port = ports
    # kv-index only chooses among a model's backends.
    has_choice = any(each.workers + len(each.engine) > 1 for each in each_model)
    feeds = tuple(feed for each in each_model for feed in backend_feeds(each))
    if not feeds:  # Every unload ends a stream of events, and a worker's crash is reported anyway.
        console.expected_events.add("KV events interrupted")
    plan.services = common_services(
        replace(settings, model="", served_model_name=None, chat_template=None, engine=()),
        gateway_port,
        ingest_port,
        kv_index_port if has_choice else None,
        feeds,
        launcher_url=loopback_url(plan.launcher_port),
    )


async def _check_store(settings: MeshSettings) -> tuple[str, list[CorpusKey]]:
    """Returns the mesh's secret and all corpora. Raises if the store is down, since the services would just wait."""
    secret = MeshSecret(settings)
    async with open_store(settings) as store:
        await store.workers(settings.model_name or "any")
        with suppress(DraftmeshError):  # A full or read-only store cannot take a new secret.
            await secret.refresh(store)
        with suppress(DraftmeshError):  # Redis may not let this user scan.
            return secret.value, await store.every_key()
    return secret.value, []


async def _active_corpora(settings: MeshSettings, model_names: set[str]) -> list[Manifest]:
    found: list[Manifest] = []
    with suppress(DraftmeshError):  # Only the greeting needs them, and the services wait for a store that is down.
        async with open_store(settings) as store:
            for name in model_names:
                found += (await store.manifests(name)).values()
    return sorted((manifest for manifest in found if manifest.active), key=lambda manifest: manifest.key)
