"""What the arrays of a trained head must be, before any native code reads them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray


def check_arrays(arrays: Mapping[str, NDArray[Any]], *, hidden_size: int, layers: int, vocab_size: int) -> None:
    """Raises `ValueError` with the cause. `layers` is the number of the model's layers that the head reads."""
    if not arrays:
        raise ValueError("it has no arrays")
    for name, array in arrays.items():
        if not array.size:
            raise ValueError(f"its array {name!r} is empty")
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise ValueError(f"its array {name!r} has values that are not finite")
