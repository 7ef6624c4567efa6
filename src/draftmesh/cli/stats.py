"""`draftmesh stats`: a running gateway's counts of tokens, and the time that its drafts saved."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from urllib.parse import urlencode

import msgspec
from rich.console import Console
from rich.table import Column, Table

from draftmesh.client.http import client_of, request
from draftmesh.shared.tally import LOOKUP, Stats, Tally, Totals

_USAGE = ("Requests", "Tokens in", "Tokens out", "Drafted", "Request time", "Saved")
_SHARES = ("Tokens", "Share", "Saved")
_METHOD = f"""\
Saved is an estimate from the workers' own step costs: the plain steps that accepted
tokens replaced, at the same batch size, less the time of all nodes, rejected ones too.
"{LOOKUP}" is the search for drafts. To measure the gain, run `draftmesh bench`."""


def stats(
    *,
    url: str = "http://127.0.0.1:8000",
    api_key: str | None = None,
    model: str | None = None,
    served_model_name: str | None = None,
    json: bool = False,
) -> None:
    """Show what a gateway has served since it started, and the time that drafts saved, by source and corpus.

    Parameters
    ----------
    url
        The server's address.
    api_key
        The key of the tenant to show. The admin key shows every tenant, but only the operator's corpora.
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
        print(f"Tokens: {msgspec.structs.replace(found, by_source={}, decode_tokens=0).describe()}.")
    if found.output_tokens:
        print(*_speeds(found), _saving(found), sep="\n")
    if found.by_tenant:
        tenants = sorted(found.by_tenant.items())
        rows = [[name, each, *_usage(own)] for name, tenant in tenants for each, own in sorted(tenant.by_model.items())]
        _print(["Tenant", "Model"], _USAGE, rows)
    if len(found.by_model) > 1:
        _print(["Model"], _USAGE, [[name, *_usage(own)] for name, own in sorted(found.by_model.items())])
    if not found.output_tokens:
        return
    sources = found.by_source | {"not drafted": found.output_tokens - sum(found.by_source.values())}
    _print(["Source"], _SHARES, _shares(sources, found.saved_by_source, found.output_tokens))
    if found.by_corpus:
        _print(["Corpus"], _SHARES, _shares(found.by_corpus, found.saved_by_corpus, found.output_tokens))
    if found.saved_by_source:
        print(f"\n{_METHOD}")


def _speeds(totals: Totals) -> list[str]:
    rates = (
        (totals.decode_tokens, totals.decode_seconds, "per stream, after its first token"),
        (
            totals.output_tokens,
            totals.busy_seconds,
            f"all together, over {totals.busy_seconds:,.1f} s with requests open",
        ),
    )
    return [
        f"Speed: {tokens / seconds:,.1f} tokens/s {label}." for tokens, seconds, label in rates if tokens and seconds
    ]


def _saving(totals: Totals) -> str:
    if not totals.saved_by_source:
        return "No saving is estimated. That takes requests with speculation, on our workers without --fixed-draft."
    saved_s = totals.saved_seconds
    if saved_s < 0:
        return f"Drafting cost the workers about {-saved_s:,.1f} s more than it saved."
    return f"Drafting saved the workers about {saved_s:,.1f} s."


def _usage(tally: Tally) -> list[str]:
    counts = map("{:,}".format, (tally.requests, tally.prompt_tokens, tally.output_tokens))
    drafted = f"{sum(tally.by_source.values()) / tally.output_tokens:.1%}" if tally.output_tokens else "-"
    saved_s = tally.saved_seconds if tally.saved_by_source else None
    return [*counts, drafted, _seconds(tally.request_seconds), _seconds(saved_s)]


def _shares(tokens: dict[str, int], saved_s: dict[str, float], output_tokens: int) -> list[list[str]]:
    """A source whose nodes were all rejected has no tokens, but a cost."""
    counts = Counter(dict.fromkeys(saved_s, 0) | tokens).most_common()
    return [[name, f"{count:,}", f"{count / output_tokens:.1%}", _seconds(saved_s.get(name))] for name, count in counts]


def _seconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds:z,.2f} s"


def _print(names: Sequence[str], figures: Sequence[str], rows: list[list[str]]) -> None:
    table = Table(*names, *(Column(title, justify="right") for title in figures), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    print()
    Console(markup=False, emoji=False, width=1000).print(table)


async def _fetch(url: str, api_key: str | None, model: str | None) -> Stats:
    query = f"?{urlencode({'model': model})}" if model else ""
    async with client_of(url, api_key) as (client, url), request(client, "GET", f"{url}/v1/stats{query}") as response:
        return msgspec.json.decode(await response.read(), type=Stats)
