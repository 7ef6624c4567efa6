"""`draftmesh up`: the whole mesh on one machine."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Annotated

from cyclopts import Parameter

from draftmesh.cli.greeting import greeting
from draftmesh.cli.sglang import NO_FLAGS, SglangFlags
from draftmesh.mesh.mesh import Mesh
from draftmesh.mesh.settings import MeshSettings
from draftmesh.services.worker.runners.gpus import gpu_count
from draftmesh.shared.service import stop_signals
from draftmesh.shared.training_folders import TRAINING_FOLDER


def up(settings: Annotated[MeshSettings, Parameter(name="*")], *, sglang: SglangFlags = NO_FLAGS) -> None:
    settings = sglang.applied_to(settings)
    if path := sglang.speculative_ngram_external_corpus_path:
        settings = replace(settings, corpus=(*settings.corpus, path))
    mesh = Mesh(settings)
    mesh.prepare()
    asyncio.run(_serve_until_signal(mesh))


async def _serve_until_signal(mesh: Mesh) -> None:
    """The first signal lets open requests finish, and a second Ctrl-C ends them."""
    stop, hurry = stop_signals()

    async def serve() -> None:
        async with mesh:
            print(_greeting(mesh), flush=True)
            await asyncio.Event().wait()

    async def cancel_at_each_signal() -> None:
        for signal in stop, hurry:
            await signal.wait()
            serving.cancel()

    serving, cancelling = asyncio.create_task(serve()), asyncio.create_task(cancel_at_each_signal())
    try:
        with suppress(asyncio.CancelledError):
            await serving
    finally:
        cancelling.cancel()


def _greeting(mesh: Mesh) -> str:
    settings = mesh.settings
    takes_generic_path = settings.workers > 0 and settings.implementation == "auto" and settings.device != "cpu"
    return greeting(
        mesh.url,
        settings.model_name,
        has_keys=settings.has_keys,
        learn=settings.learn,
        examples_in=settings.data_path / TRAINING_FOLDER if settings.train else None,
        could_use_kernels=takes_generic_path and gpu_count() > 0,
        stored=mesh.stored_corpora,
    )
