"""`draftmesh ps`: the models that a running server has in memory."""

import asyncio
import time

import msgspec
from rich.console import Console
from rich.table import Column, Table

from draftmesh.client.http import client_of, request
from draftmesh.errors import DraftmeshError
from draftmesh.shared.memory import in_gib


class _Model(msgspec.Struct, frozen=True):
    id: str
    task: str | None = None
    state: str | None = None
    memory_bytes: int | None = None
    max_model_len: int | None = None
    expires_at: float | None = None


class _Listing(msgspec.Struct, frozen=True):
    data: list[_Model]


def ps(*, url: str = "http://127.0.0.1:8000", api_key: str | None = None, json: bool = False) -> None:
    """Show the models that a running server has loaded, with their share of the memory budget.

    Parameters
    ----------
    url
        The server's address.
    api_key
        The server's API key, if it has keys.
    json
        Print the results as JSON.
    """
    offered = asyncio.run(_fetch(url, api_key))
    if not all(model.state for model in offered):
        raise DraftmeshError(f"The server at {url} does not say which of its models are loaded.")
    models = [model for model in offered if model.state in ("loading", "loaded")]
    if json:
        print(msgspec.json.encode(models).decode())
    elif not models:
        print(f"No model is loaded. Models on offer: {len(offered)}.")
    else:
        figures = (Column(title, justify="right") for title in ("Memory", "Context"))
        table = Table("Model", "Task", *figures, "Unloads", box=None, pad_edge=False)
        for model in models:
            memory = in_gib(model.memory_bytes) if model.memory_bytes else "-"
            context = f"{model.max_model_len:,}" if model.max_model_len else "-"
            table.add_row(model.id, model.task, memory, context, _unloads(model))
        Console(markup=False, emoji=False, highlight=False, width=1000).print(table)


def _unloads(model: _Model) -> str:
    if model.state == "loading":
        return "(loading)"
    if model.expires_at is None:
        return "stays"
    minutes, seconds = divmod(max(0, round(model.expires_at - time.time())), 60)
    hours, minutes = divmod(minutes, 60)
    return f"in {hours} h {minutes} min" if hours else f"in {minutes} min {seconds} s" if minutes else f"in {seconds} s"


async def _fetch(url: str, api_key: str | None) -> list[_Model]:
    async with client_of(url, api_key) as (client, url), request(client, "GET", f"{url}/v1/models") as response:
        return msgspec.json.decode(await response.read(), type=_Listing).data
