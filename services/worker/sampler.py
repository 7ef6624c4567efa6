"""From one row of logits to the next token."""

import math

from draftmesh.cython_ext.sampling import draw, finite_deviation, noise_key
from draftmesh.services.worker.model.base import Floats
from draftmesh.shared.errors import DraftmeshError
from draftmesh.shared.wire import GenerateRequest

GREEDY_BELOW = 1e-5


def sample(logits: Floats, request: GenerateRequest, position: int) -> int:
    """The token at output `position`: a pure function, so drafts, batches and preemption cannot change it."""
    settings = request.sampling
    likeliest = int(logits.argmax())
    largest = float(logits[likeliest])
    if not math.isfinite(largest):
        raise DraftmeshError("The model produced logits that are not finite.", status=500)
    if settings.temperature < GREEDY_BELOW:
        return likeliest
    cutoff = -math.inf
    if settings.top_n_sigma > 0:
        cutoff = largest - settings.top_n_sigma * finite_deviation(logits, largest)
    key = noise_key(request.seed, request.sample_index, position)
    return draw(logits, likeliest, cutoff, settings.temperature, key)
