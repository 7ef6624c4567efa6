"""What a model's packaging adds to requests, as the Modelfile of an Ollama model does."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import msgspec


class PresetMessage(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    role: Literal["system", "user", "assistant"]
    content: str = ""


@dataclass(frozen=True, kw_only=True)
class Preset:
    """Apart from `messages`, each part is a default that a request's own value replaces."""

    system: str = ""
    """The system message of a chat that does not start with one."""
    messages: tuple[PresetMessage, ...] = ()
    """The turns that come before those of every chat."""
    stops: tuple[str, ...] = ()
    max_tokens: int | None = None
    seed: int | None = None
    penalties: Mapping[str, float] = field(default_factory=dict)
    """Those of the model's sampling defaults that see only the last `penalty_window` tokens, the prompt's included."""
    penalty_window: int | None = None
    """None is the whole context."""
