"""What can be said of a model without loading it."""

import time
from dataclasses import dataclass, field
from typing import Literal

State = Literal["unloaded", "loading", "loaded", "unavailable"]
"""An unloaded model loads at its next request. An unavailable one should have a ready backend, and has none."""


@dataclass(frozen=True, kw_only=True)
class ModelStatus:
    """None means that the gateway does not know."""

    state: State
    context_length: int | None = None
    weights_id: str | None = None
    size_bytes: int | None = None
    """The size of the weights on disk."""
    modified: float = field(default_factory=time.time)
    """When the weights were written, or else when the gateway learned of the model, in Unix time."""
    memory_bytes: int | None = None
    expires: float | None = None
    """When the model will be unloaded if it stays idle, in Unix time. None if it stays, or is not loaded."""
