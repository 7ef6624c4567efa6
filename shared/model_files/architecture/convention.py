"""How a file format stores a family's tensors, where that differs from what the layers expect."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Convention:
    """The defaults describe a Llama in safetensors. The loader undoes the differences, so layers see only one form."""

    renamed: Mapping[str, str] = field(default_factory=dict)
    """Maps parts of Llama's tensor names to the parts that the files have in their place."""
    norm_offset: float = 0.0
    """The loader adds this to the stored weights of each norm."""
    interleaved_experts: bool = False
    """The experts' gate and up outputs alternate, and their matrices are transposed or in MXFP4."""
    logarithmic_decay: bool = True
    """A gated-delta layer's `A_log` holds the logarithm of its negated decay rates, and not the rates themselves."""
    token_map_offsets: bool = True
    """An EAGLE-3 head's `d2t` holds each token's id less its index, and not the id itself."""
    tiled_value_heads: bool = False
    """Value head h of a gated-delta layer reads key head h % key_heads. Otherwise neighbours share a key head.

    This is the one difference that reaches the kernels. Undoing it would reorder the columns of the output projection,
    which would split its quantized blocks and change the order of its sums.
    """
