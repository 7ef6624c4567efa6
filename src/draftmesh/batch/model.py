"""Which model answers a batch, so that the answers of two models never end up in one output."""

import asyncio
import time
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec

from draftmesh.batch.output import Origin
from draftmesh.client.http import Server, client_of, request
from draftmesh.errors import DraftmeshError

_POLL_S = 0.25


class ModelIdentity(NamedTuple):
    name: str
    weights_id: str | None
    """The weights' checksum, or None if the server does not report one."""

    def origin(self, asked_for: str | None) -> Origin:
        return Origin(model=asked_for or self.name, weights_id=self.weights_id)


class _Card(msgspec.Struct):
    id: str
    owned_by: str | None = None
    max_model_len: int | None = None
    weights_id: str | None = None


class _Cards(msgspec.Struct):
    data: Annotated[list[_Card], msgspec.Meta(min_length=1)]


async def model_of_server(server: Server, patience_s: float) -> ModelIdentity:
    """Asks a server for its model. A gateway learns the weights from its first worker, so this waits for one."""
    deadline_s = time.monotonic() + patience_s
    async with client_of(server.url, server.api_key) as (client, url):
        while True:
            async with request(client, "GET", f"{url}/v1/models") as response:
                card = msgspec.json.decode(await response.read(), type=_Cards).data[0]
            if card.owned_by != "draftmesh" or card.max_model_len is not None:
                return ModelIdentity(card.id, card.weights_id)
            if time.monotonic() >= deadline_s:
                raise DraftmeshError(f"The server at {url} has no worker that is ready; {url}/health says why.")
            await asyncio.sleep(_POLL_S)


def model_on_disk(model: str, quantize: Literal["q8_0", "q4_0"] | None, data_path: Path) -> ModelIdentity:
    """Returns what a mesh with these settings would serve, without loading the model."""
    from draftmesh.services.worker.runners.select import open_servable_model
    from draftmesh.services.worker.settings import EngineSettings
    from draftmesh.shared.model_files.identity import weights_id

    files = open_servable_model(model, EngineSettings(quantize=quantize))
    return ModelIdentity(model, weights_id(files, quantize, data_path))
