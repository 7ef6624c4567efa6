"""Rotary position embeddings, as tables for the kernels."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftmesh.shared.model_files.architecture.rope import Rope


def head_order(rope: Rope, head_dim: int) -> NDArray[np.intp]:
    """Reorders a head's dimensions so that partial RoPE pairs those half a head apart, as the kernels do."""
    rotated, dims = rope.rotated(head_dim), np.arange(head_dim)
    first, second = np.split(dims[:rotated], 2)
    rest = np.split(dims[rotated:], 2)
    return np.concatenate([first, rest[0], second, rest[1]])


def rope_table(
    rope: Rope, head_dim: int, positions: range, length: int, divisors: NDArray[Any] | None = None
) -> NDArray[np.float32]:
    """Returns [position, (cos, sin) x head_dim / 2] for a context of `length`. Angles are float32, as in training."""
    rotated = rope.rotated(head_dim)
    frequencies = rope.rope_theta ** -(np.arange(0, rotated, 2) / rotated)
    if divisors is not None:
        frequencies /= divisors
    if rope.rope_type == "proportional":
        frequencies[int(rope.partial_rotary_factor * head_dim // 2) :] = 0
    frequencies = _scaled(rope, frequencies, length).astype(np.float32)
    angles = np.outer(np.array(positions, dtype=np.float32), frequencies).astype(np.float64)
    table = identity_table(head_dim, len(positions))
    table[:, : rotated // 2] = np.cos(angles) * _magnitude(rope)
    table[:, head_dim // 2 :][:, : rotated // 2] = np.sin(angles) * _magnitude(rope)
    return table


def _scaled(rope: Rope, frequencies: NDArray[np.float64], length: int) -> NDArray[np.float64]:
    original = rope.original_max_position_embeddings
    match rope.rope_type:
        case "linear" | "proportional":
            return frequencies / rope.factor
        case "longrope":
            return frequencies / np.array(
                (rope.long_factor if rope.is_long(length) else rope.short_factor) or 1, np.float64
            )
        case "llama3":
            turns = original * frequencies / (2 * np.pi)
            kept = np.clip((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor), 0, 1)
        case "yarn":
            count = len(frequencies)
            # `low` and `high` are the dimensions that make this many turns within the original context.
            low, high = (
                count * math.log(original / (2 * math.pi * turns)) / math.log(rope.rope_theta)
                for turns in (rope.beta_fast or 32, rope.beta_slow or 1)
            )
            if rope.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, 2 * count - 1)
            kept = 1 - np.clip((np.arange(count) - low) / (high - low or 0.001), 0, 1)
        case _:
            return frequencies
    scaled: NDArray[np.float64] = frequencies * (kept + (1 - kept) / rope.factor)
    return scaled


def _magnitude(rope: Rope) -> float:
    if rope.rope_type not in ("yarn", "longrope"):
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = math.log(max(1.0, rope.factor))
    if rope.rope_type == "longrope":
        return math.sqrt(1 + growth / math.log(rope.original_max_position_embeddings))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + 0.1 * rope.mscale * growth) / (1 + 0.1 * rope.mscale_all_dim * growth)
    return 1 + 0.1 * growth


def identity_table(head_dim: int, length: int) -> NDArray[np.float32]:
    """Returns a table that rotates nothing, for layers and dimensions without RoPE."""
    return np.tile(np.repeat(np.array([1, 0], np.float32), head_dim // 2), (length, 1))
