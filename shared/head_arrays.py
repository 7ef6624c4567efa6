"""What the arrays of a trained head must be, before any native code reads them.

docs/reference/storage.md says what each one means.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

WIDTH_STEP = 32
"""A head's widths are multiples of this, so that its rows are whole blocks of quantized weights."""
MAX_WIDTH, MAX_INNER, MAX_BLOCKS, MAX_TOKENS = 4096, 16384, 8, 65536


def check_arrays(arrays: Mapping[str, NDArray[Any]], *, hidden_size: int, layers: int, vocab_size: int) -> None:
    """Raises `ValueError` with the cause. `layers` is the number of the model's layers that the head reads."""
    if (down := arrays.get("down")) is None or down.ndim != 3 or "token_ids" not in arrays:
        raise ValueError("it lacks the array 'token_ids', or an array 'down' with three axes")
    (blocks, width, inner), tokens = down.shape, arrays["token_ids"].size
    for what, size, step, most in (
        ("blocks", blocks, 1, MAX_BLOCKS),
        ("width", width, WIDTH_STEP, MAX_WIDTH),
        ("inner width", inner, WIDTH_STEP, MAX_INNER),
        ("tokens", tokens, 1, MAX_TOKENS),
    ):
        if not 0 < size <= most or size % step:
            raise ValueError(f"its {what} must be a positive multiple of {step} up to {most}, not {size}")
    shapes = {
        "token_ids": (tokens,),
        "embedding": (tokens + 1, width),
        "mean": (layers, hidden_size),
        "scale": (layers, hidden_size),
        "from_model": (width, layers * hidden_size),
        "from_parent": (width, width),
        "gate": (blocks, inner, width),
        "up": (blocks, inner, width),
        "down": (blocks, width, inner),
        "to_model": (hidden_size + layers, width),
        "to_model_bias": (hidden_size + layers,),
        "output": (tokens, hidden_size),
        "output_bias": (tokens,),
    }
    if names := sorted(shapes.keys() ^ arrays.keys()):
        raise ValueError(f"it {'lacks the' if names[0] in shapes else 'has the unknown'} array {names[0]!r}")
    for name, shape in shapes.items():
        array, dtype = arrays[name], "int32" if name == "token_ids" else "float16"
        if (array.shape, array.dtype.name) != (shape, dtype):
            raise ValueError(f"its array {name!r} must be {dtype} {shape}, not {array.dtype.name} {array.shape}")
        if not np.isfinite(array).all():
            raise ValueError(f"its array {name!r} has values that are not finite")
    ids = arrays["token_ids"]
    if ids.min() < 0 or ids.max() >= vocab_size or len(np.unique(ids)) < tokens:
        raise ValueError(f"its 'token_ids' must be distinct, and below the model's {vocab_size}")
