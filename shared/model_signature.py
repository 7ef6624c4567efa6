"""Telling a model from others of the same shapes, in a way that holds for all of its quantizations.

No quantization rounds the weights of norms, so they tell even a fine-tune from its base. Matrices are rounded, so a
difference in them counts only beyond what their types explain.

A head fits a model if their signatures have the same tokenizer and sizes, and their samples agree:

    Sample    Holds                                          Must be
    norms     64 weights of each of 16 layers' input norms   99% equal, to the precision of bfloat16
    matrices  128 weights of each of 4 attention outputs     Apart by at most 2.5 times both models' combined `rounding`

Samples are evenly spaced, and are stored as float16 in base64.
"""

import math
import struct
from collections.abc import Sequence
from typing import Annotated

import msgspec

MAX_SAMPLED = 1024

_Size = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
_Sample = Annotated[bytes, msgspec.Meta(min_length=2, max_length=2 * MAX_SAMPLED)]

# A copy in bfloat16 moves a weight by up to half a step of that type, and the sample's float16 by a sixteenth of one.
_NORM_TOLERANCE_STEPS = 0.7
_MOST_CHANGED_NORMS = 0.01
_ROUNDING_MARGIN = 2.5


class ModelSignature(msgspec.Struct, frozen=True, kw_only=True):
    tokenizer_fingerprint: Annotated[str, msgspec.Meta(max_length=64)]
    hidden_size: _Size
    layers: _Size
    vocab_size: _Size
    norms: _Sample
    """Weights from fixed places in the layers' input norms, as little-endian float16."""
    matrices: _Sample
    """The same, from the attention's output projections."""
    rounding: Annotated[float, msgspec.Meta(ge=0, le=1)]
    """The relative error that the types of those matrices typically cause."""

    def __post_init__(self) -> None:
        for sample in self.norms, self.matrices:
            if len(sample) % 2 or not all(map(math.isfinite, _values(sample))):
                raise ValueError("A sample of weights must consist of finite float16 values")

    def difference(self, served: "ModelSignature") -> str | None:
        """Says how this model differs from `served`, or returns None if both can be one model."""
        if self.tokenizer_fingerprint != served.tokenizer_fingerprint:
            return "it has another tokenizer"
        for what, own, theirs in (
            ("hidden size", self.hidden_size, served.hidden_size),
            ("number of layers", self.layers, served.layers),
            ("vocabulary size", self.vocab_size, served.vocab_size),
        ):
            if own != theirs:
                return f"its {what} is {own}, not {theirs}"
        if (len(self.norms), len(self.matrices)) != (len(served.norms), len(served.matrices)):
            return "it has other kinds of layers"
        if (changed := changed_share(self.norms, served.norms)) > _MOST_CHANGED_NORMS:
            return f"it has the same shapes, but {changed:.0%} of its norms' weights differ, as in another fine-tune"
        distance = relative_distance(self.matrices, served.matrices)
        if distance > _ROUNDING_MARGIN * math.hypot(self.rounding, served.rounding):
            return f"it has the same shapes, but its matrices differ by {distance:.0%}, which no rounding explains"
        return None


def changed_share(first: bytes, second: bytes) -> float:
    """The share of two samples' weights that differ by more than a conversion between float types can explain."""
    changed = 0
    for a, b in zip(_values(first), _values(second), strict=True):
        # Gemma stores a weight less 1, and the stored value decides the size of a step.
        step = 2.0 ** (math.frexp(max(abs(a), abs(b), abs(a - 1)))[1] - 8)
        changed += abs(a - b) > _NORM_TOLERANCE_STEPS * step
    return changed / (len(first) // 2)


def relative_distance(first: bytes, second: bytes) -> float:
    a, b = _values(first), _values(second)
    return math.dist(a, b) / (max(math.hypot(*a), math.hypot(*b)) or 1)


def _values(sample: bytes) -> Sequence[float]:
    return struct.unpack(f"<{len(sample) // 2}e", sample)
