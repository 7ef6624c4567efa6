"""One request's inputs and results, while the worker has it."""

import time
from itertools import accumulate, chain

import numpy as np
from numpy.typing import NDArray

from draftmesh.services.worker.runners.batch import Floats
from draftmesh.shared.wire import EmbedRequest

Ids = NDArray[np.int32]

_TOKEN_BYTES = 9  # An id is in the job's array, and in the body that aiohttp keeps until the answer.
_INPUT_BYTES = 16  # An input's start and second segment.


class Job:
    """The inputs join passes in order. The ids are held in one array, which takes a tenth of the memory of lists."""

    def __init__(self, request: EmbedRequest, width: int) -> None:
        self.tenant, self.priority = request.tenant, request.priority
        self._starts = np.fromiter(accumulate(map(len, request.inputs), initial=0), np.int64)
        self._tokens = np.fromiter(chain.from_iterable(request.inputs), np.int32, self._starts[-1])
        self._second_segments = np.array(request.second_segments or np.diff(self._starts), np.int64)
        self.results: Floats = np.empty((len(request.inputs), width), np.float32)
        self.taken = 0
        """The number of inputs whose last token has joined a pass."""
        self.arrived_s = time.monotonic()
        self.queued_s: float | None = None
        """How long the job waited for its first pass, once that has begun."""

    @staticmethod
    def bytes_for(request: EmbedRequest, width: int) -> int:
        return _TOKEN_BYTES * sum(map(len, request.inputs)) + len(request.inputs) * (4 * width + _INPUT_BYTES)

    def __len__(self) -> int:
        return len(self.results)

    def tokens(self, index: int) -> Ids:
        return self._tokens[self._starts[index] : self._starts[index + 1]]

    def second_segment(self, index: int) -> int:
        """The index in an input from which its tokens have the type 1."""
        return int(self._second_segments[index])

    def common_prefix(self) -> int:
        """The number of tokens that all inputs begin with, short of the last token of any."""
        starts, most = self._starts[:-1], int(np.diff(self._starts).min()) - 1
        heads = self._tokens[starts[:, None] + np.arange(most)]
        return int(np.append((heads == heads[0]).all(axis=0), False).argmin())
