"""Counts of requests' tokens and of the draft sources behind them, for log lines, `/v1/stats` and summaries."""

from collections import Counter

import msgspec

ADMIN = "(admin)"
"""What logs and statistics call the holder of the admin key. No tenant can have this name."""
LOOKUP = "lookup"
"""In `saved_by_source`, the time of searching the texts for drafts, which belongs to no single source."""


class Tally(msgspec.Struct, kw_only=True):
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    steps: int = 0
    decode_tokens: int = 0
    """The output tokens that came after each response's first step."""
    decode_seconds: float = 0.0
    """The time of those tokens, summed over the responses. Their quotient is the speed of one stream."""
    request_seconds: float = 0.0
    """The time from arrival to end, summed over the requests."""
    by_source: dict[str, int] = {}
    """Output tokens by the source that drafted them."""
    by_corpus: dict[str, int] = {}
    saved_by_source: dict[str, float] = {}
    """An estimate of the workers' seconds that each source saved, less those that it cost. It may be negative.

    "lookup" is the cost of searching for drafts. External backends and workers with --fixed-draft give no estimate.
    """

    @property
    def saved_seconds(self) -> float:
        return sum(self.saved_by_source.values())

    def add(self, other: "Tally") -> None:
        for name in Tally.__struct_fields__:
            own, theirs = getattr(self, name), getattr(other, name)
            if isinstance(own, dict):
                setattr(self, name, own | {key: own.get(key, 0) + value for key, value in theirs.items() if value})
            else:
                setattr(self, name, own + theirs)

    def describe(self, *, per_stream: bool = False) -> str:
        """With `per_stream` the rate is labelled, as it must be in a sum of requests that may have run at once."""
        if not (self.steps or self.output_tokens):
            return f"{self.prompt_tokens:,} in"
        parts = [f"{self.prompt_tokens:,} in ({self.cached_tokens:,} cached)", f"{self.output_tokens:,} out"]
        if self.decode_tokens and self.decode_seconds:
            parts.append(f"{self.decode_tokens / self.decode_seconds:,.1f} tokens/s" + " per stream" * per_stream)
        if self.steps:
            parts.append(f"{self.output_tokens / self.steps:.2f} tokens a step")
        sources = ", ".join(f"{name} {count:,}" for name, count in Counter(self.by_source).most_common())
        return ", ".join(parts) + f" ({sources})" * bool(sources)


class Totals(Tally, kw_only=True):
    """The sum of many requests."""

    busy_seconds: float = 0.0
    """The time in which any of them was generating or waiting for a worker. It gives the speed of all together."""
    saved_by_corpus: dict[str, float] = {}
    """The saving of the source "corpus", divided among the corpora in proportion to their tokens."""


class TenantTotals(Totals, kw_only=True):
    by_model: dict[str, Totals] = {}
    """The same counts for each model that has answered."""


class Stats(TenantTotals, kw_only=True):
    """The requests that the caller's key has made since the gateway started. The admin's totals include all keys."""

    tenant: str | None
    """The tenant that the caller's key belongs to, or null for the operator."""
    since: int
    """When the gateway started, in Unix time."""
    by_tenant: dict[str, TenantTotals] = {}
    """Only for the admin: each tenant's counts, without the names of its corpora. The admin's own are "(admin)"."""
