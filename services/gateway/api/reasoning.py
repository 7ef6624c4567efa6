"""The fields by which clients turn a model's reasoning on or off. Every route that takes a chat takes all of them."""

from typing import Annotated, Literal, Protocol

import msgspec
from msgspec import Meta

from draftmesh.services.gateway.generation.messages import Effort

Budget = Annotated[int, Meta(ge=0, le=2**63 - 1, description="Picks an effort, and is no limit.")]
EnableThinking = Annotated[bool | None, Meta(description="Turns reasoning on or off, as in Qwen's API.")]
Think = Annotated[
    bool | Effort | None, Meta(description="Turns reasoning on or off, or sets its effort, as in Ollama.")
]


class ReasoningOptions(msgspec.Struct, frozen=True):
    """`effort` is OpenAI's field, and the other two are OpenRouter's."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Budget | None = None


class Thinking(msgspec.Struct, frozen=True):
    """As in Anthropic's API, where between_tools also means that reasoning is off."""

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Budget | None = None


class Switches(Protocol):
    @property
    def reasoning(self) -> ReasoningOptions: ...
    @property
    def thinking(self) -> Thinking | bool | None: ...
    @property
    def enable_thinking(self) -> bool | None: ...
    @property
    def think(self) -> bool | Effort | None: ...


def effort_of(request: Switches, stated: Effort | None = None, *, off_by_default: bool = False) -> Effort | None:
    """Returns None if the template is to decide. `stated` is the dialect's own field for the effort.

    A switch that turns reasoning off wins over the others, and a named effort wins over a budget.
    """
    thinking, budget = request.thinking, request.reasoning.max_tokens
    if isinstance(thinking, Thinking):
        budget = thinking.budget_tokens or budget
        thinking = thinking.type in ("enabled", "adaptive")
    switches = (thinking, request.enable_thinking, request.think, request.reasoning.enabled)
    is_on = any(switches) or bool(budget or request.reasoning.effort)
    if False in switches or (off_by_default and not is_on):
        return "none"
    if named := stated or request.reasoning.effort or (request.think if isinstance(request.think, str) else None):
        return named
    if budget:
        return "low" if budget <= 2048 else "medium" if budget <= 16384 else "high"
    return "medium" if is_on else None
