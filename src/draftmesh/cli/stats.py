"""`draftmesh stats`: a running gateway's counts of drafted tokens."""

import asyncio
from collections import Counter
from datetime import UTC, datetime

import msgspec
from rich.console import Console
from rich.table import Column, Table

from draftmesh.client.http import client_of, request
from draftmesh.shared.tally import Stats


def stats(*, url: str = "http://127.0.0.1:8000", api_key: str | None = None, json: bool = False) -> None:
    """Show how many output tokens came from drafts since a gateway started, by source and by corpus.

    Parameters
    ----------
    url
        The server's address.
    api_key
        The key of the tenant to show. The admin key shows totals over all tenants, but only the operator's corpora.
    json
        Print the results as JSON.
    """
    found = asyncio.run(_fetch(url, api_key))
    if json:
        print(msgspec.json.encode(found).decode())
        return
    since, whose = datetime.fromtimestamp(found.since, UTC), f" of {found.tenant}" if found.tenant else ""
    print(f"Requests{whose} since {since:%Y-%m-%d %H:%M} UTC: {found.requests:,}.")
    if not found.output_tokens:
        return
    print(f"Tokens: {msgspec.structs.replace(found, by_source={}).describe()}.")
    sources = found.by_source | {"not drafted": found.output_tokens - sum(found.by_source.values())}
    for title, counts in ("Source", sources), ("Corpus", found.by_corpus):
        table = Table(title, *(Column(name, justify="right") for name in ("Tokens", "Share")), box=None, pad_edge=False)
        for name, count in Counter(counts).most_common():
            table.add_row(name, f"{count:,}", f"{count / found.output_tokens:.1%}")
        if counts:
            print()
            Console(markup=False, emoji=False, width=1000).print(table)


async def _fetch(url: str, api_key: str | None) -> Stats:
    async with client_of(url, api_key) as (client, url), request(client, "GET", f"{url}/v1/stats") as response:
        return msgspec.json.decode(await response.read(), type=Stats)
