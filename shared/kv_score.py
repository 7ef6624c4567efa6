"""The bodies of kv_index's `POST /v1/score`, which travel as JSON."""

from typing import Annotated

import msgspec


class ScoreRequest(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    model: str
    """The model name that the pods publish their events under, or the name of a LoRA adapter."""
    token_ids: list[Annotated[int, msgspec.Meta(ge=0, le=2**32 - 1)]]
    cache_salt: str | None = None
    """Only blocks stored under this salt count. Our workers salt with the request's scope, known only in the mesh."""


class ScoreReply(msgspec.Struct, frozen=True, kw_only=True):
    scores: dict[str, float]
    """For each pod (the `host:port` of its serving URL), the leading blocks that it holds, weighted by their tier.

    A pod without the first block is left out.
    """
    block_size: int
    """The number of tokens in a block."""
