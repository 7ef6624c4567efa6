"""Logprobs in the shape of each route."""

from collections.abc import Sequence

from draftmesh.services.gateway.api.answers import ChatLogprobs, CompletionLogprobs, TokenLogprob, TopLogprob
from draftmesh.services.gateway.generation.events import ScoredToken
from draftmesh.services.gateway.output.token_bytes import TokenBytes
from draftmesh.shared.wire import Logprobs


def chat_logprobs(table: TokenBytes, scored: Sequence[ScoredToken]) -> ChatLogprobs:
    content = []
    for token, _, logprobs in scored:
        assert logprobs  # A chat echoes no prompt.
        others = zip(logprobs.top_ids, logprobs.top, strict=True)
        top = [TopLogprob(table.text(other), value, table.integers(other)) for other, value in others]
        content.append(TokenLogprob(table.text(token), logprobs.own, table.integers(token), top))
    return ChatLogprobs(content)


def completion_logprobs(table: TokenBytes, scored: Sequence[ScoredToken]) -> CompletionLogprobs:
    return CompletionLogprobs(
        tokens=[table.text(entry.token) for entry in scored],
        token_logprobs=[entry.logprobs.own if entry.logprobs else None for entry in scored],
        top_logprobs=[_top_map(table, entry.token, entry.logprobs) if entry.logprobs else None for entry in scored],
        text_offset=[entry.offset for entry in scored],
    )


def _top_map(table: TokenBytes, token: int, logprobs: Logprobs) -> dict[str, float]:
    top: dict[str, float] = {}
    # The likeliest token comes first, so that it is kept if two tokens print alike.
    for other, value in zip(logprobs.top_ids, logprobs.top, strict=True):
        top.setdefault(table.text(other), value)
    top.setdefault(table.text(token), logprobs.own)
    return top
