"""What the arrays of a trained head must be, before any native code reads them.

`token_ids` is I32, and `mean`, `scale` and `output_bias` are F16. The others are matrices in ggml's Q4_0, as U8: each
row is padded to whole blocks of 32 values, which take 18 bytes. H is the model's hidden size and L the number of
`hidden_layers`. A head has T tokens, B blocks, a width W and an inner width I. Both widths are multiples of 32.

    Array        Shape, in values  Use
    token_ids    T                 The distinct tokens that the head can guess
    mean, scale  L, H              Standardize the RMS-normalized hidden states
    embedding    T + 1, W          The node's token; all other tokens share the last row
    from_model   W, L * H          Adds the hidden states, at the root
    from_parent  W, W              Adds the parent's state, below the root
    gate, up     B, I, W           Residual SwiGLU blocks. Their RMS-normalized result is the node's state
    down         B, W, I
    output       T + L, W          Gives T logits from the state, and a weight for each layer
    output_bias  T + L
    lens         T, H              Gives logits from each layer's hidden state, which are added with those weights
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

BLOCK, BLOCK_BYTES = 32, 18
"""The values and the bytes in a block of ggml's Q4_0, in which the matrices are stored."""
MAX_WIDTH, MAX_INNER, MAX_BLOCKS, MAX_TOKENS = 4096, 16384, 8, 65536


def check_arrays(arrays: Mapping[str, NDArray[Any]], *, hidden_size: int, layers: int, vocab_size: int) -> None:
    """Raises `ValueError` with the cause. `layers` is the number of the model's layers that the head reads."""
    for name, axes in ("token_ids", 1), ("gate", 3), ("down", 3):
        if name not in arrays or arrays[name].ndim != axes:
            raise ValueError(f"it lacks an array {name!r} with {axes} axes")
    (blocks, width, _), inner, tokens = arrays["down"].shape, arrays["gate"].shape[1], len(arrays["token_ids"])
    for what, size, step, most in (
        ("blocks", blocks, 1, MAX_BLOCKS),
        ("width", width, BLOCK, MAX_WIDTH),
        ("inner width", inner, BLOCK, MAX_INNER),
        ("tokens", tokens, 1, MAX_TOKENS),
    ):
        if not 0 < size <= most or size % step:
            raise ValueError(f"its {what} must be a positive multiple of {step} up to {most}, not {size}")
    matrices = {
        "embedding": (tokens + 1, width),
        "from_model": (width, layers * hidden_size),
        "from_parent": (width, width),
        "gate": (blocks, inner, width),
        "up": (blocks, inner, width),
        "down": (blocks, width, inner),
        "output": (tokens + layers, width),
        "lens": (tokens, hidden_size),
    }
    expected = {
        "token_ids": ("int32", (tokens,)),
        "mean": ("float16", (layers, hidden_size)),
        "scale": ("float16", (layers, hidden_size)),
        "output_bias": ("float16", (tokens + layers,)),
    } | {name: ("uint8", (*rows, -(-inputs // BLOCK) * BLOCK_BYTES)) for name, (*rows, inputs) in matrices.items()}
    if names := sorted(expected.keys() ^ arrays.keys()):
        raise ValueError(f"it {'lacks the' if names[0] in expected else 'has the unknown'} array {names[0]!r}")
    for name, (dtype, shape) in expected.items():
        array = arrays[name]
        if (array.dtype.name, array.shape) != (dtype, shape):
            raise ValueError(f"its array {name!r} must be {dtype} {shape}, not {array.dtype.name} {array.shape}")
        # A block starts with its scale, a float16.
        if not np.isfinite(array.reshape(-1, BLOCK_BYTES).view("<f2")[:, 0] if name in matrices else array).all():
            raise ValueError(f"its array {name!r} has values that are not finite")
    ids = arrays["token_ids"]
    if ids.min() < 0 or ids.max() >= vocab_size or len(np.unique(ids)) < tokens:
        raise ValueError(f"its 'token_ids' must be distinct, and below the model's {vocab_size}")
