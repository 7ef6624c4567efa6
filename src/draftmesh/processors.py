"""The public interface of logit processors, which docs/reference/sampling.md describes."""

from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

__all__ = ["LogitsProcessor"]

Logits = NDArray[np.float32]
TokenIds = NDArray[np.int32]


class LogitsProcessor(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A subclass declares its arguments as annotated fields, and defines `__call__`."""

    @classmethod
    def validate(cls, args: dict[str, Any]) -> Self:
        """Makes the processor for one request. A `ValueError`, from `__post_init__` too, refuses the request."""
        return msgspec.convert(args, cls)

    def __call__(self, logits: Logits, prompt_ids: TokenIds, output_ids: TokenIds) -> Logits:
        """Returns the next token's logits [vocabulary], which it may change in place. -inf bans a token.

        It must be a pure function of its inputs, so that a request resumes unchanged on another worker.
        """
        raise NotImplementedError
