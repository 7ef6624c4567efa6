"""Rotary position embeddings, as config.json describes them."""

from typing import Any, Literal

import msgspec


class Rope(msgspec.Struct, kw_only=True, frozen=True):
    """The `rope_parameters` of config.json."""

    rope_type: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"] = "default"
    rope_theta: float = 10000.0
    partial_rotary_factor: float = 1.0
    factor: float = 1.0
    original_max_position_embeddings: int = 8192
    attention_factor: float | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float | None = None
    beta_slow: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()
    llama_4_scaling_beta: float = 0.0

    def rotated(self, head_dim: int) -> int:
        """Returns how many of a head's dimensions are rotated.

        Proportional RoPE counts them all, though it rotates some by an angle of 0.
        """
        if self.rope_type == "proportional":
            return head_dim
        return int(head_dim * self.partial_rotary_factor + 1e-6)

    def is_long(self, length: int) -> bool:
        """Whether longrope uses its long factors.

        The served context `length` decides this once, so that no token depends on what follows it.
        """
        return self.rope_type == "longrope" and length > self.original_max_position_embeddings


def rope_parameters(fields: dict[str, Any]) -> dict[str, Any]:
    """Collects what transformers 4 wrote in several places of config.json."""
    rope = {name: fields[name] for name in ("rope_theta", "partial_rotary_factor") if fields.get(name)}
    given = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if any(isinstance(value, dict) for value in given.values()):
        raise ValueError("one RoPE for each type of layer is not implemented in this family")
    found: dict[str, Any] = rope | {name: value for name, value in given.items() if value is not None}
    if original := fields.get("original_max_position_embeddings"):
        found["original_max_position_embeddings"] = original
    found.setdefault("rope_type", found.get("type", "default"))
    if found["rope_type"] in ("yarn", "longrope") and (length := fields.get("max_position_embeddings")):
        found.setdefault("factor", length / found.setdefault("original_max_position_embeddings", length))
    return found
