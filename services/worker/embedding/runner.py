"""What the scheduler asks of a model."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from draftmesh.services.worker.embedding.job import Job
from draftmesh.services.worker.runners.batch import Floats


class Piece(NamedTuple):
    """A part of a pass: some tokens of one input."""

    job: Job
    tokens: int
    is_last: bool
    """The piece ends its input, so the pass gives a result for it."""


class EmbeddingRunner(ABC):
    """Fills a pass with `add`, and computes it with `run`. No result depends on the other inputs of its pass."""

    max_length: int
    vocab_size: int
    token_types: int
    width: int
    """The number of values in a result."""
    fingerprint: str

    @abstractmethod
    def add(self, job: Job) -> Piece | None:
        """Adds tokens of the input `job.taken`, or returns None if the pass is full. An empty pass is never full.

        The piece belongs to another job, if that one must finish an input before there is memory for this one.
        """

    @abstractmethod
    def run(self) -> Floats:
        """Returns a row for each last piece, valid until the next run. It empties the pass even if it raises."""

    def release(self, job: Job) -> None:  # noqa: B027
        """Frees what is kept for a job that has ended. This is called between passes."""
