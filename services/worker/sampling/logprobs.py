"""Logprobs, which come from the raw logits whatever the sampler does."""

import math

from draftmesh.cython_ext.sampling.logits import likeliest_tokens, log_normaliser
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.runners.batch import Floats
from draftmesh.shared.wire import Logprobs

_FLOOR = -9999.0


def checked_argmax(logits: Floats) -> int:
    """Returns the argmax of a row of logits, and raises if its maximum is not finite."""
    likeliest = int(logits.argmax())  # numpy's argmax finds a NaN first, if there is one.
    if not math.isfinite(logits[likeliest]):
        raise DraftmeshError("The model produced logits that are not finite.", status=500)
    return likeliest


def logprobs_of(logits: Floats, token: int, count: int) -> Logprobs:
    normaliser = log_normaliser(logits, float(logits[checked_argmax(logits)]))
    top_ids = likeliest_tokens(logits, count)
    own, *top = (max(logit - normaliser, _FLOOR) for logit in logits[[token, *top_ids]].tolist())
    return Logprobs(own, top_ids, top)
