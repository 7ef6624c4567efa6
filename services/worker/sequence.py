"""One request's state inside the engine."""

import sys
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass

from draftmesh.services.worker.sampling.grammar import GrammarState
from draftmesh.services.worker.sampling.sampler import Sampler
from draftmesh.shared.priority import is_background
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
        self.priority = request.priority
        self.is_background = is_background(request.priority)
        self.sampler = sampler
        self.grammar = grammar
        self.emit = emit
        """The engine's thread calls this with each frame of the answer, so it must not block."""
        self.tokens = array("i", request.prompt_ids + request.output_ids)
        self.pages: list[int] = []
        self.window_pages: list[int] = []
        """The pages of sliding layers, if those have their own.

        Entries behind the window are stale: those pages have been released.
        """
        self.state: int | None = None
        """The slot that holds the state of the sequence's recurrent layers."""
        self.cached = 0
        """How many of `tokens` have their keys and values in `pages`."""
        self.shared_pages = 0
        """How many of `pages` are in the prefix cache."""
        self.prompt_logprobs: list[Logprobs] = []
        """The prompt logprobs computed so far. They are kept when the sequence is preempted."""
        self.unrecorded = sys.maxsize
        """The position of the first token whose row is still to be recorded for training."""
        self.arrived_s = time.monotonic()
        self.admission: Admission | None = None
        self.group: object = (request.tenant, request.group) if request.group else id(self)
        """A key that all the choices of one API request share."""
        self.follows: tuple[Sequence, int] | None = None
        """While this sequence waits: another that is prefilling the same tokens, and where their shared pages end."""
        self.protected_until = 0
        """Until it has this many tokens, the sequence gives its slot to no newcomer."""
        self.last_step = 0
        """The number of the last step in which the sequence decoded."""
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
        """How many leading tokens need no logits, and so may come from the prefix cache."""
        return min(self.unrecorded, len(self.prompt_logprobs) if self.unscored else len(self.tokens) - 1)

    @property
    def acceptance_ratio(self) -> float:
        """The ratio of recently accepted draft tokens to expected ones.

        It corrects the drafter's scores for conditions such as a high temperature.
        """
        return (self._accepted + _ACCEPTANCE_PRIOR) / (self._expected + _ACCEPTANCE_PRIOR)

    def note_draft(self, expected: float, accepted: int) -> None:
        self._expected = self._expected * _ACCEPTANCE_DECAY + expected
        self._accepted = self._accepted * _ACCEPTANCE_DECAY + accepted
