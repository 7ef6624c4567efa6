import numpy as np
from numpy.typing import NDArray

def noise_key(seed: int, sample_index: int, position: int) -> int:
    """Returns the key for one sampling step. A token's noise depends only on this key and the token's id."""

def noise(key: int, token: int) -> float:
    """The Gumbel noise that `sample` adds to this token's scaled logit."""

def finite_deviation(logits: NDArray[np.float32], largest: float) -> float:
    """The population standard deviation of the finite logits, the greatest of which is `largest`."""

def sample_token(
    logits: NDArray[np.float32], likeliest: int, cutoff: float, temperature: float, top_p: float, min_p: float, key: int
) -> int:
    """Samples by Gumbel-max: returns the argmax of logit / temperature + noise.

    Only the logits that pass `cutoff`, then `top_p`, then `min_p` take part.

    `likeliest` is the plain argmax. At the edge of `top_p`, equal logits are kept in order of id.
    """

def log_normaliser(logits: NDArray[np.float32], largest: float) -> float:
    """log(sum(exp(logits))), summed in one order on every processor."""

def likeliest_tokens(logits: NDArray[np.float32], count: int) -> list[int]:
    """Returns the ids of the `count` likeliest tokens, likeliest first. On a tie, the lower id comes first."""
