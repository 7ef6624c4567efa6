"""`draftmesh ps`: the models that a running server has in memory."""

import asyncio
from datetime import UTC, datetime, timedelta

import msgspec
from rich.console import Console
from rich.table import Column, Table

from draftmesh.client.http import client_of, request
from draftmesh.shared.memory import in_gib

_NEVER = timedelta(days=36_500)  # Ollama's API gives a model that stays a date further off than this.


class _Loaded(msgspec.Struct, frozen=True):
    name: str
    size: int = 0
    context_length: int | None = None
    expires_at: datetime | None = None


class _Listing(msgspec.Struct, frozen=True):
    models: list[_Loaded]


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
    models, now = asyncio.run(_fetch(url, api_key)), datetime.now(UTC)
    if json:
        rows = [
            {
                "name": model.name,
                "memory_bytes": model.size or None,
                "context": model.context_length or None,
                "unloads_in_s": _remaining_s(model, now),
            }
            for model in models
        ]
        print(msgspec.json.encode(rows).decode())
    elif not models:
        print("No model is loaded.")
    else:
        figures = (Column(title, justify="right") for title in ("Memory", "Context"))
        table = Table("Model", *figures, "Unloads", box=None, pad_edge=False)
        for model in models:
            context = f"{model.context_length:,}" if model.context_length else "-"
            table.add_row(
                model.name, in_gib(model.size) if model.size else "-", context, _when(_remaining_s(model, now))
            )
        Console(markup=False, emoji=False, highlight=False, width=1000).print(table)


def _remaining_s(model: _Loaded, now: datetime) -> int | None:
    if not model.expires_at or model.expires_at - now > _NEVER:
        return None
    return max(0, round((model.expires_at - now).total_seconds()))


def _when(remaining_s: int | None) -> str:
    if remaining_s is None:
        return "stays"
    minutes, seconds = divmod(remaining_s, 60)
    hours, minutes = divmod(minutes, 60)
    return f"in {hours} h {minutes} min" if hours else f"in {minutes} min {seconds} s" if minutes else f"in {seconds} s"


async def _fetch(url: str, api_key: str | None) -> list[_Loaded]:
    async with client_of(url, api_key) as (client, url), request(client, "GET", f"{url}/api/ps") as response:
        return msgspec.json.decode(await response.read(), type=_Listing).models
