"""How `draftmesh train` divides its time between collecting examples and training on them."""

import time
from dataclasses import dataclass

from draftmesh.training.collecting import Counts

_JUDGING_SHARE = 0.06
"""The share of the time that is kept for judging and publishing the head."""
_LEAST_TRAINING_SHARE = 0.2
_LEAST_HELD_OUT_TOKENS = 200


@dataclass(frozen=True, kw_only=True)
class Schedule:
    started_s: float
    seconds: float
    training_s_per_token: float
    """What the trainer's full number of passes takes on this machine, for each token."""
    least_tokens: int
    """The trainer needs this many."""
    wanted_tokens: int | None
    """A number of tokens that the user has asked for, even if there is then no time for every pass."""
    most_tokens: int
    """As many as fit on the disk."""

    @property
    def training_s(self) -> float:
        """The time from now until the training must end."""
        return self.started_s + (1 - _JUDGING_SHARE) * self.seconds - time.monotonic()

    @property
    def is_late(self) -> bool:
        """Whether the collection must end now, whatever it has."""
        return self.training_s <= _LEAST_TRAINING_SHARE * self.seconds

    def collected_share(self, counts: Counts, since_s: float) -> float:
        """How far the collection that began at `since_s` has come. It is to end at 1.

        It goes on until the time that is left is just what the tokens so far take to train on. So it needs no forecast
        of its own rate, which changes with the lengths of prompts and answers.
        """
        spent_s, left_s = time.monotonic() - since_s, self.training_s
        by_deadline = spent_s / max(1e-9, spent_s + left_s - _LEAST_TRAINING_SHARE * self.seconds)
        by_disk = (counts.training + counts.held_out) / self.most_tokens
        if self.wanted_tokens:
            balanced = counts.training / self.wanted_tokens
        else:
            balanced = (spent_s + counts.training * self.training_s_per_token) / max(1e-9, spent_s + left_s)
        if counts.training < self.least_tokens or counts.held_out < _LEAST_HELD_OUT_TOKENS:
            balanced = min(balanced, 0.99)
        return max(balanced, by_deadline, by_disk)
