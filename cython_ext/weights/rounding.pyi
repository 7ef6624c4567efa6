import numpy as np
from numpy.typing import NDArray

def round_blocks(values: NDArray[np.float32], scales: NDArray[np.float32], codes: NDArray[np.uint8]) -> None:
    """Rounds `values`, [block, 32], to Q4_0's `scales`, [block], and `codes`, [block, 16]."""
