"""Rotary position embeddings, as tables for the kernels."""

import math
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray


class Rope(msgspec.Struct, kw_only=True, frozen=True):
    """`rope_parameters` of config.json."""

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
        """How many of a head's dimensions are rotated. Proportional RoPE rotates them all, some by no angle."""
        if self.rope_type == "proportional":
            return head_dim
        return int(head_dim * self.partial_rotary_factor + 1e-6)

    def head_order(self, head_dim: int) -> NDArray[np.intp]:
        """The kernels rotate dimensions half a head apart. This order of a head makes partial RoPE do so too."""
        rotated, dims = self.rotated(head_dim), np.arange(head_dim)
        first, second = np.split(dims[:rotated], 2)
        rest = np.split(dims[rotated:], 2)
        return np.concatenate([first, rest[0], second, rest[1]])

    def is_long(self, length: int) -> bool:
        """longrope's factors are chosen once, by the served context, so that no token depends on what follows it."""
        return self.rope_type == "longrope" and length > self.original_max_position_embeddings

    def table(
        self, head_dim: int, positions: range, length: int, divisors: NDArray[Any] | None = None
    ) -> NDArray[np.float32]:
        """[position, (cos, sin) x head_dim / 2], for a context of `length`. Angles are float32, as in training."""
        rotated = self.rotated(head_dim)
        frequencies = self.rope_theta ** -(np.arange(0, rotated, 2) / rotated)
        if divisors is not None:
            frequencies /= divisors
        if self.rope_type == "proportional":
            frequencies[int(self.partial_rotary_factor * head_dim // 2) :] = 0
        frequencies = self._scaled(frequencies, length).astype(np.float32)
        angles = np.outer(np.array(positions, dtype=np.float32), frequencies).astype(np.float64)
        table = identity_table(head_dim, len(positions))
        table[:, : rotated // 2] = np.cos(angles) * self._magnitude()
        table[:, head_dim // 2 :][:, : rotated // 2] = np.sin(angles) * self._magnitude()
        return table

    def _scaled(self, frequencies: NDArray[np.float64], length: int) -> NDArray[np.float64]:
        original = self.original_max_position_embeddings
        match self.rope_type:
            case "linear" | "proportional":
                return frequencies / self.factor
            case "longrope":
                return frequencies / np.array(
                    (self.long_factor if self.is_long(length) else self.short_factor) or 1, np.float64
                )
            case "llama3":
                turns = original * frequencies / (2 * np.pi)
                kept = np.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
            case "yarn":
                count = len(frequencies)
                # The dimensions that make this many turns within the original context.
                low, high = (
                    count * math.log(original / (2 * math.pi * turns)) / math.log(self.rope_theta)
                    for turns in (self.beta_fast or 32, self.beta_slow or 1)
                )
                if self.truncate:
                    low, high = math.floor(low), math.ceil(high)
                low, high = max(low, 0), min(high, 2 * count - 1)
                kept = 1 - np.clip((np.arange(count) - low) / (high - low or 0.001), 0, 1)
            case _:
                return frequencies
        scaled: NDArray[np.float64] = frequencies * (kept + (1 - kept) / self.factor)
        return scaled

    def _magnitude(self) -> float:
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        growth = math.log(max(1.0, self.factor))
        if self.rope_type == "longrope":
            return math.sqrt(1 + growth / math.log(self.original_max_position_embeddings))
        if self.mscale and self.mscale_all_dim:
            return (1 + 0.1 * self.mscale * growth) / (1 + 0.1 * self.mscale_all_dim * growth)
        return 1 + 0.1 * growth


def identity_table(head_dim: int, length: int) -> NDArray[np.float32]:
    """For layers and dimensions without RoPE."""
    return np.tile(np.repeat(np.array([1, 0], np.float32), head_dim // 2), (length, 1))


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
