"""`draftmesh stats`: a running gateway's counts of drafted tokens."""

import asyncio
from collections import Counter
from datetime import UTC, datetime
from urllib.parse import urlencode

import msgspec
from rich.console import Console
from rich.table import Column, Table

from draftmesh.client.http import client_of, request
from draftmesh.shared.tally import Stats, Tally


def stats(
    *,
    url: str = "http://127.0.0.1:8000",
    api_key: str | None = None,
    model: str | None = None,
    served_model_name: str | None = None,
    json: bool = False,
) -> None:
    """Show how many output tokens came from drafts since a gateway started, by model, source and corpus.

    Parameters
    ----------
    url
        The server's address.
    api_key
        The key of the tenant to show. The admin key shows totals over all tenants, but only the operator's corpora.
    model
        Count only this model's requests.
    served_model_name
        The model's name at the server; --model by default.
    json
        Print the results as JSON.
    """
    model = served_model_name or model
    found = asyncio.run(_fetch(url, api_key, model))
    if json:
        print(msgspec.json.encode(found).decode())
        return
    since, whose = datetime.fromtimestamp(found.since, UTC), f" of {found.tenant}" if found.tenant else ""
    print(f"Requests{whose}{f' to {model}' if model else ''} since {since:%Y-%m-%d %H:%M} UTC: {found.requests:,}.")
    if found.prompt_tokens or found.output_tokens:
        print(f"Tokens: {msgspec.structs.replace(found, by_source={}).describe()}.")
    if len(found.by_model) > 1:
        _print(_table_of_models(found.by_model))
    if not found.output_tokens:
        return
    sources = found.by_source | {"not drafted": found.output_tokens - sum(found.by_source.values())}
    for title, counts in ("Source", sources), ("Corpus", found.by_corpus):
        table = Table(title, *(Column(name, justify="right") for name in ("Tokens", "Share")), box=None, pad_edge=False)
        for name, count in Counter(counts).most_common():
            table.add_row(name, f"{count:,}", f"{count / found.output_tokens:.1%}")
        if counts:
            _print(table)


def _table_of_models(tallies: dict[str, Tally]) -> Table:
    columns = (Column(name, justify="right") for name in ("Requests", "Tokens in", "Tokens out", "Drafted"))
    table = Table("Model", *columns, box=None, pad_edge=False)
    for name, tally in sorted(tallies.items()):
        drafted = f"{sum(tally.by_source.values()) / tally.output_tokens:.1%}" if tally.output_tokens else "-"
        table.add_row(name, *map("{:,}".format, (tally.requests, tally.prompt_tokens, tally.output_tokens)), drafted)
    return table


def _print(table: Table) -> None:
    print()
    Console(markup=False, emoji=False, width=1000).print(table)


async def _fetch(url: str, api_key: str | None, model: str | None) -> Stats:
    query = f"?{urlencode({'model': model})}" if model else ""
    async with client_of(url, api_key) as (client, url), request(client, "GET", f"{url}/v1/stats{query}") as response:
        return msgspec.json.decode(await response.read(), type=Stats)
