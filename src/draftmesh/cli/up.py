"""`draftmesh up`: the whole mesh on one machine."""

import asyncio
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Annotated

from cyclopts import ArgumentCollection, Group, Parameter

from draftmesh.cli.configuration import ConfigFile
from draftmesh.cli.greeting import greeting
from draftmesh.cli.main import app
from draftmesh.cli.model_tables import checked_table
from draftmesh.cli.sglang import NO_FLAGS, SglangFlags
from draftmesh.errors import DraftmeshError
from draftmesh.mesh.mesh import Mesh
from draftmesh.mesh.settings import MeshSettings
from draftmesh.mesh.supervisor import longest_stop_s
from draftmesh.shared.service import stop_signals
from draftmesh.shared.systemd import notify
from draftmesh.shared.training_folders import TRAINING_FOLDER


def _refuse_both_spellings(arguments: ArgumentCollection) -> None:
    """Arguments replace the model of a variable or of --config, but one that was typed must not be dropped."""
    sources = {each.field_info.name: each.tokens[0].source for each in arguments if each.tokens}
    if "models" in sources and sources.get("model") == "cli":
        raise DraftmeshError("Name the models as arguments (or in DRAFTMESH_MODELS), or one with --model; not both.")


_NAMING = "Parameters", Group(validator=_refuse_both_spellings)
_DEFAULTS = MeshSettings()


def up(
    *models: Annotated[str, Parameter(group=_NAMING)],
    settings: Annotated[MeshSettings, Parameter(name="*", group=_NAMING)] = _DEFAULTS,
    sglang: SglangFlags = NO_FLAGS,
) -> None:
    """Run the whole mesh on this machine.

    Parameters
    ----------
    models
        Hugging Face ids (owner/repo, or owner/repo:Q4_K_M for a GGUF), GGUF files, folders, or ollama:NAME:TAG.
        By default the tables [models.NAME] of --config, each with its own flags, or else all that have been pulled.
        Several load on demand.
    """
    mesh = mesh_for(models, settings, sglang)
    notify(STATUS="Fetching and loading")
    mesh.prepare()
    asyncio.run(_serve_until_signal(mesh))


def mesh_for(models: tuple[str, ...], settings: MeshSettings, sglang: SglangFlags = NO_FLAGS) -> Mesh:
    """Arguments choose the models, among the tables of --config too. Without any, --model and all tables are served."""
    settings = sglang.applied_to(settings)
    if path := sglang.speculative_ngram_external_corpus_path:
        settings = replace(settings, corpus=(*settings.corpus, path))
    tables = {
        name: checked_table(config.path, name, table, config.overridden)
        for config in app.config
        if isinstance(config, ConfigFile)
        for name, table in config.models.items()
    }
    for name, count in Counter(models).items():
        if count > 1:
            raise DraftmeshError(f"The model {name} is named twice. To serve it in two ways, use tables in --config.")
    if len(models) == 1 and models[0] and models[0] not in tables:
        return Mesh(replace(settings, model=models[0]))
    if models:
        return Mesh(replace(settings, model=""), {name: tables.get(name, {}) for name in models})
    return Mesh(settings, tables)


async def _serve_until_signal(mesh: Mesh) -> None:
    """The first signal lets open requests finish, and a second Ctrl-C ends them."""
    stop, hurry = stop_signals()

    async def serve() -> None:
        async with mesh:
            print(_greeting(mesh), flush=True)
            notify(READY=1, STATUS=f"Serving at {mesh.url}")
            await asyncio.Event().wait()

    async def cancel_at_each_signal() -> None:
        for signal in stop, hurry:
            await signal.wait()
            # The gateway stops first and then the other services, so the unit needs no change when --drain-s does.
            stop_us = round(2 * longest_stop_s(mesh.settings) * 1e6)
            notify(STOPPING=1, STATUS="Finishing open requests", EXTEND_TIMEOUT_USEC=stop_us)
            serving.cancel()

    serving, cancelling = asyncio.create_task(serve()), asyncio.create_task(cancel_at_each_signal())
    try:
        with suppress(asyncio.CancelledError):
            await serving
    finally:
        cancelling.cancel()


def _greeting(mesh: Mesh) -> str:
    settings, each_model = mesh.settings, mesh.model_settings or [mesh.settings]
    return greeting(
        mesh.url,
        mesh.offers,
        has_keys=settings.has_keys,
        learn=settings.learn,
        examples_in=settings.data_path / TRAINING_FOLDER if any(each.train for each in each_model) else None,
        could_use_kernels=len(mesh.model_settings) == 1 and _could_use_gpu_kernels(each_model[0]),
        stored=mesh.stored_corpora,
        corpora=mesh.corpora,
        has_tenants=settings.api_keys_file is not None,
        disk=settings,
    )


def _could_use_gpu_kernels(settings: MeshSettings) -> bool:
    from draftmesh.services.worker.runners.gpus import gpu_count  # A mesh of several models is spared its memory.

    return settings.workers > 0 and settings.implementation == "auto" and settings.device != "cpu" and gpu_count() > 0
