"""One request's state inside the engine."""

import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass

from draftmesh.services.worker.sampling.grammar import GrammarState
from draftmesh.services.worker.sampling.sampler import Sampler
from draftmesh.shared.wire import Frame, GenerateRequest, Logprobs

_ACCEPTANCE_PRIOR = 4.0
_ACCEPTANCE_DECAY = 0.95


@dataclass(frozen=True, slots=True)
class Admission:
    """Statistics from when a request first joined the batch."""

    cached_tokens: int
    queued_s: float


class Sequence:
    def __init__(
        self,
        request: GenerateRequest,
        sampler: Sampler,
        emit: Callable[[Frame], None],
        grammar: GrammarState | None = None,
    ) -> None:
        self.request = request
        self.sampler = sampler
        self.grammar = grammar
        self.emit = emit
        """Called on the engine's thread. It must not block."""
        self.tokens = array("i", request.prompt_ids + request.output_ids)
        self.pages: list[int] = []
        self.window_pages: list[int] = []
        """Like `pages`, for sliding layers that have their own. Those behind the window are no longer its own."""
        self.state: int | None = None
        """Where its recurrent layers' state is."""
        self.cached = 0
        """How many of `tokens` have their keys and values in `pages`."""
        self.shared_pages = 0
        """How many of `pages` are in the prefix cache."""
        self.prompt_logprobs: list[Logprobs] = []
        """Those known so far. They outlast a preemption."""
        self.arrived_s = time.monotonic()
        self.admission: Admission | None = None
        self.group: object = (request.tenant, request.group) if request.group else id(self)
        """Equal for the choices of one API request."""
        self.follows: tuple[Sequence, int] | None = None
        """While it waits: a sequence that is prefilling the same tokens, and where the pages that they share end."""
        self._expected = self._accepted = 0.0

    @property
    def output_length(self) -> int:
        return len(self.tokens) - len(self.request.prompt_ids)

    @property
    def uncached(self) -> int:
        return len(self.tokens) - self.cached

    @property
    def is_decoding(self) -> bool:
        return self.uncached == 1

    @property
    def unscored(self) -> int:
        """How many prompt logprobs are still to be computed."""
        request = self.request
        return len(request.prompt_ids) - 1 - len(self.prompt_logprobs) if request.prompt_logprobs else 0

    @property
    def skippable(self) -> int:
        """How many leading tokens need not give logits, and so may come from the prefix cache."""
        return len(self.prompt_logprobs) if self.unscored else len(self.tokens) - 1

    @property
    def acceptance_ratio(self) -> float:
        """Recently accepted draft tokens over expected ones. It corrects scores for, say, a high temperature."""
        return (self._accepted + _ACCEPTANCE_PRIOR) / (self._expected + _ACCEPTANCE_PRIOR)

    def note_draft(self, expected: float, accepted: int) -> None:
        self._expected = self._expected * _ACCEPTANCE_DECAY + expected
        self._accepted = self._accepted * _ACCEPTANCE_DECAY + accepted
