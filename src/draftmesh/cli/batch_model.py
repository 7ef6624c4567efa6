"""Which model answers a batch, so that the answers of two models never end up in one output."""

import asyncio
import time
from pathlib import Path
from typing import Annotated

import msgspec

from draftmesh.cli.batch_files import ServedModel
from draftmesh.cli.measure import client_of, request
from draftmesh.cli.server import Server, ServerSettings
from draftmesh.errors import DraftmeshError

_POLL_S = 0.25


class _Card(msgspec.Struct):
    id: str
    owned_by: str | None = None
    max_model_len: int | None = None
    weights_id: str | None = None


class _Cards(msgspec.Struct):
    data: Annotated[list[_Card], msgspec.Meta(min_length=1)]


async def served_model(server: Server, patience_s: float) -> ServedModel:
    """Waits for a gateway's first worker, since the gateway knows its weights only then."""
    deadline_s = time.monotonic() + patience_s
    async with client_of(server.url, server.api_key) as (client, url):
        while True:
            async with request(client, "GET", f"{url}/v1/models") as response:
                card = msgspec.json.decode(await response.read(), type=_Cards).data[0]
            if card.owned_by != "draftmesh" or card.max_model_len is not None:
                return ServedModel(card.id, card.weights_id)
            if time.monotonic() >= deadline_s:
                raise DraftmeshError(f"The server at {url} has no worker that is ready; {url}/health says why.")
            await asyncio.sleep(_POLL_S)


def model_on_disk(settings: ServerSettings) -> ServedModel:
    """Returns what a mesh with these settings would serve, without loading the model."""
    from draftmesh.services.worker.runners.select import open_servable_model
    from draftmesh.services.worker.settings import EngineSettings
    from draftmesh.shared.model_files.identity import weights_id

    assert settings.model
    files = open_servable_model(settings.model, EngineSettings(quantize=settings.quantize))
    return ServedModel(settings.model, weights_id(files, settings.quantize, Path(settings.data_dir).expanduser()))
