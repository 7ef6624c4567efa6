"""The fields with which a client lets the inputs of an embedding or reranking model be cut."""

from typing import Annotated, Literal

from msgspec import Meta

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.fields import NO_LIMIT, PrioritizedRequest, TokenLimit
from draftmesh.services.gateway.api.foreign_fields import Refusals

REFUSED: Refusals = {
    "truncation_side": ("", "right"),
    "truncation_direction": ("", "right", "Right"),
    "max_tokens": ("`truncate_prompt_tokens`",),
    "max_length": ("`truncate_prompt_tokens`",),
    "chat_template_kwargs": ("", {}),
    "chat_template": ("",),
    "pooling": ("",),
    "pooling_type": ("",),
}
"""The fields of other servers that would change the result on both routes."""


class TruncatingRequest(PrioritizedRequest, frozen=True, kw_only=True):
    truncate: Annotated[
        bool | Literal["END", "NONE"], Meta(description="Cut an input that is too long, instead of refusing it.")
    ] = False
    truncation: Annotated[bool, Meta(description="Voyage's name for `truncate`.")] = False
    truncate_prompt_tokens: Annotated[
        TokenLimit | None, Meta(description="Cut each input to this many tokens; -1 stands for the model's limit.")
    ] = None
    user: Annotated[str | None, Meta(description="Has no effect: the API key decides the tenant.")] = None

    @property
    def may_truncate(self) -> bool:
        return self.truncate in (True, "END") or self.truncation or self.truncate_prompt_tokens is not None

    @property
    def token_limit(self) -> int | None:
        if self.truncate_prompt_tokens == 0:
            raise DraftmeshError("`truncate_prompt_tokens` must be positive, or -1.", param="truncate_prompt_tokens")
        return None if self.truncate_prompt_tokens == NO_LIMIT else self.truncate_prompt_tokens
