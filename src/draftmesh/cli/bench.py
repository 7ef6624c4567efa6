"""`draftmesh bench`: the speed of a server on your own prompts."""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from cyclopts import Parameter
from rich.console import Console
from rich.table import Column, Table

from draftmesh.client.measure import Run, Summary, connect, measure, speculation_variants
from draftmesh.shared.settings import Positive, checked
from draftmesh.simulator.request_log import read_prompts

_ROWS = {
    "Requests": ("requests", "d"),
    "Output tokens": ("output_tokens", "d"),
    "Decode tokens/s, per client": ("decode_tokens_per_s", ".1f"),
    "Total tokens/s": ("total_tokens_per_s", ".1f"),
    "First token, median ms": ("first_token_median_ms", ".0f"),
    "First token, worst ms": ("first_token_max_ms", ".0f"),
    "Tokens per step": ("tokens_per_step", ".2f"),
}


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    url: str = "http://127.0.0.1:8000"
    """The server's address."""
    model: str | None = None
    """The model to ask for. By default a gateway's only one that generates, or the first of another server."""
    api_key: str | None = None
    """The server's API key, which is sent as a bearer token."""
    route: Literal["chat", "completions"] = "chat"
    """Send each prompt as a user's message, or as raw text."""
    max_tokens: Positive = 128
    """The most tokens in an answer."""
    temperature: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    """The sampling temperature; 0 is greedy."""
    seed: int = 0
    """The seed of every request, which makes sampled answers comparable."""
    concurrency: Positive = 1
    """How many requests to have in flight at once."""
    every: Positive = 1
    """Take every Nth prompt, starting with the first."""
    limit: Positive | None = None
    """Take at most this many prompts."""
    encoding: str = "utf-8"
    """The encoding of the file, such as cp1252 or utf-16."""
    json: bool = False
    """Print the results as JSON."""


@dataclass(frozen=True)
class Report:
    runs: dict[str, Summary]
    """The runs are named "off" and "on" for a draftmesh server. Any other server has one, named "server"."""
    decode_speedup: float | None = None
    equal_outputs: int | None = None


def bench(requests: Path, *, settings: Annotated[BenchSettings, Parameter(name="*")] = BenchSettings()) -> None:
    """Measure an OpenAI-compatible server; on draftmesh, compare speculation on and off.

    Parameters
    ----------
    requests
        JSON Lines, JSON, CSV or Parquet, with a "prompt" string in each row.
    """
    settings = checked(settings)
    prompts = read_prompts(requests, settings.encoding)[:: settings.every][: settings.limit]
    report = _report(asyncio.run(_measure(prompts, settings)))
    if settings.json:
        print(msgspec.json.encode(report).decode())
    else:
        _print_table(report)


async def _measure(prompts: list[str], settings: BenchSettings) -> dict[str, Run]:
    async with connect(
        settings.url,
        model=settings.model,
        api_key=settings.api_key,
        chat=settings.route == "chat",
        max_tokens=settings.max_tokens,
        temperature=settings.temperature,
        seed=settings.seed,
    ) as target:
        targets = speculation_variants(target) if target.is_draftmesh else {"server": target}
        with Console(stderr=True).status(f"Sending {len(prompts)} prompts", refresh_per_second=1):
            return await measure(targets, prompts, settings.concurrency)


def _report(runs: dict[str, Run]) -> Report:
    summaries = {name: run.summary() for name, run in runs.items()}
    if "on" not in runs:
        return Report(summaries)
    on, off = summaries["on"].decode_tokens_per_s, summaries["off"].decode_tokens_per_s
    return Report(summaries, on / off if on and off else None, runs["on"].equal_outputs(runs["off"]))


def _print_table(report: Report) -> None:
    compared = report.equal_outputs is not None
    table = Table("Speculation" if compared else "", *(Column(name, justify="right") for name in report.runs), box=None)
    for label, (name, style) in _ROWS.items():
        values = [getattr(summary, name) for summary in report.runs.values()]
        table.add_row(label, *("-" if value is None else format(value, style) for value in values))
    Console().print(table)
    if compared:
        print(f"\nEqual outputs: {report.equal_outputs} of {report.runs['on'].requests}")
    if report.decode_speedup:
        print(f"Decode speed-up: {report.decode_speedup:.2f}x")
