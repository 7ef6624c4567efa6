"""What a forward pass returns: samples, logits and hidden states."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from draftmesh.services.worker.models.decoder import LAST_LAYER
from draftmesh.services.worker.runners.batch import Batch, Floats

UNSAMPLED = -2
"""Stands for the sample of a draft node whose grammar mask could not be computed before the forward pass."""

ReadHidden = Callable[[int, Sequence[int]], Floats]
"""Takes a layer and rows of the batch, and copies their hidden states to the host."""


class TokenSampler(Protocol):
    """The part of a request's sampler that turns a row of output into the request's next token."""

    def sample(self, logits: Floats) -> int: ...

    def take(self, token: int, largest_logit: float) -> int: ...


class SequenceOutput(ABC):
    """The output rows of one sequence in a batch. Callers need not know whether the host or the device samples."""

    @property
    @abstractmethod
    def logits(self) -> Floats:
        """[row, vocabulary]. They are available unless the caller of `Runner.run` let the device sample."""

    @abstractmethod
    def sample(self, row: int, sampler: TokenSampler) -> int:
        """Returns the token for `row`, and advances `sampler` past it."""

    @abstractmethod
    def can_sample(self, row: int) -> bool:
        """Whether `sample` can be called for `row`. If it cannot, the row has to be run again in the next step."""

    @abstractmethod
    def top_tokens(self) -> tuple[Floats, NDArray[np.int32] | None]:
        """Each row's largest logits and their token ids. If the ids are None, the logits are the whole vocabulary's."""

    @abstractmethod
    def from_row(self, row: int) -> "SequenceOutput":
        """Returns this output without the rows before `row`."""


@dataclass(slots=True)
class HostLogits(SequenceOutput):
    """Logits in host memory, from which the request's own sampler samples."""

    values: Floats  # [row, vocabulary]

    @property
    def logits(self) -> Floats:
        return self.values

    def sample(self, row: int, sampler: TokenSampler) -> int:
        return sampler.sample(self.values[row])

    def can_sample(self, row: int) -> bool:
        return True

    def top_tokens(self) -> tuple[Floats, None]:
        return self.values, None

    def from_row(self, row: int) -> "HostLogits":
        return HostLogits(self.values[row:]) if row else self


@dataclass(slots=True)
class DeviceSamples(SequenceOutput):
    """Tokens that the device has sampled, so that the logits need not be copied to the host."""

    tokens: list[int]
    """Each row's sample. It is -1 if the row's logits have no finite maximum, and may be `UNSAMPLED`."""
    top_ids: NDArray[np.int32]  # [row, rank]
    top_logits: Floats  # [row, rank]

    @property
    def logits(self) -> Floats:
        raise LookupError("The device sampled this sequence, so its logits were not copied to the host.")

    def sample(self, row: int, sampler: TokenSampler) -> int:
        return sampler.take(self.tokens[row], self.top_logits[row, 0])

    def can_sample(self, row: int) -> bool:
        return self.tokens[row] != UNSAMPLED

    def top_tokens(self) -> tuple[Floats, NDArray[np.int32]]:
        return self.top_logits, self.top_ids

    def from_row(self, row: int) -> "DeviceSamples":
        return DeviceSamples(self.tokens[row:], self.top_ids[row:], self.top_logits[row:])


@dataclass(slots=True)
class StepOutput:
    """The result of `Runner.run`. It may point into the runner's buffers, so it is valid until the next run."""

    sequences: list[SequenceOutput]
    """One output for each sequence of the batch, in order."""
    read_hidden: ReadHidden
    is_pending: bool = field(default=False, kw_only=True)
    """Whether the device may still be running the pass. A GPU is not waited for if the batch has no output rows."""

    @classmethod
    def of_logits(cls, batch: Batch, logits: Floats, read_hidden: ReadHidden) -> "StepOutput":
        """Divides `logits`, [output row, vocabulary], among the batch's sequences."""
        return cls([HostLogits(logits[span]) for span in batch.output_spans], read_hidden)

    @property
    def logits(self) -> Floats:
        """A copy of all the sequences' logits, [output row, vocabulary]."""
        return np.concatenate([sequence.logits for sequence in self.sequences])

    def hidden(self, rows: Sequence[int], layer: int = LAST_LAYER) -> Floats:
        """A copy of the hidden states of some rows of the batch, [row, hidden size].

        `layer` must be one of the `hidden_layers` that the model was loaded with.
        """
        return self.read_hidden(layer, rows)
