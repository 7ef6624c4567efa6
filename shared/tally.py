"""Counts of requests' tokens and of the draft sources behind them, for log lines, `/v1/stats` and summaries."""

from collections import Counter

import msgspec


class Tally(msgspec.Struct, kw_only=True):
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    steps: int = 0
    decode_tokens: int = 0
    """The output tokens that came after each response's first step."""
    decode_seconds: float = 0.0
    by_source: dict[str, int] = {}
    """Output tokens by the source that drafted them."""
    by_corpus: dict[str, int] = {}

    def add(self, other: "Tally") -> None:
        for name in Tally.__struct_fields__:
            own, theirs = getattr(self, name), getattr(other, name)
            setattr(self, name, dict(Counter(own) + Counter(theirs)) if isinstance(own, dict) else own + theirs)

    def describe(self) -> str:
        parts = [f"{self.prompt_tokens:,} in ({self.cached_tokens:,} cached)", f"{self.output_tokens:,} out"]
        if self.decode_tokens and self.decode_seconds:
            parts.append(f"{self.decode_tokens / self.decode_seconds:,.1f} tokens/s")
        if self.steps:
            parts.append(f"{self.output_tokens / self.steps:.2f} tokens a step")
        sources = ", ".join(f"{name} {count:,}" for name, count in Counter(self.by_source).most_common())
        return ", ".join(parts) + f" ({sources})" * bool(sources)


class Stats(Tally, kw_only=True):
    """The requests that the caller's key has made since the gateway started. The admin's totals include all keys."""

    tenant: str | None
    """The tenant that the caller's key belongs to, or null for the operator."""
    since: int
    """When the gateway started, in Unix time."""
    by_model: dict[str, Tally] = {}
    """The same counts for each model that has answered."""
