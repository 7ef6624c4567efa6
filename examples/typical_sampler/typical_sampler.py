"""Locally typical sampling, as a draftmesh logit processor."""

from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from draftmesh.processors import LogitsProcessor


class Typical(LogitsProcessor, frozen=True):
    """Keeps the tokens whose surprise is nearest to the entropy, until their probabilities add up to `mass`."""

    mass: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.9

    def __call__(
        self, logits: NDArray[np.float32], prompt_ids: NDArray[np.int32], output_ids: NDArray[np.int32]
    ) -> NDArray[np.float32]:
        allowed = np.flatnonzero(logits > -np.inf)
        if not len(allowed):
            return logits
        scores = logits[allowed].astype(np.float64)
        surprise = np.logaddexp.reduce(scores) - scores
        chances = np.exp(-surprise)
        order = np.abs(surprise - (chances * surprise).sum()).argsort(kind="stable")
        kept = np.searchsorted(chances[order].cumsum(), self.mass) + 1
        logits[allowed[order[kept:]]] = -np.inf
        return logits
