"""The interface of logit processors, and the built-in one."""

from typing import Annotated, Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
TokenIds = NDArray[np.int32]


class LogitsProcessor(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A subclass declares its arguments as annotated fields, and defines `__call__`."""

    @classmethod
    def validate(cls, args: dict[str, Any]) -> Self:
        """Makes the processor for one request. A `ValueError`, from `__post_init__` too, refuses the request."""
        return msgspec.convert(args, cls)

    def __call__(self, logits: Logits, prompt_ids: TokenIds, output_ids: TokenIds) -> Logits:
        """Gives the logits [vocabulary] of the next token, and may change them in place. -inf bans a token.

        It must be a pure function of its inputs, so that a request resumes unchanged on another worker.
        """
        raise NotImplementedError


class NoRepeatNgram(LogitsProcessor, frozen=True):
    """Bans every token that would repeat an n-gram of the output."""

    size: Annotated[int, msgspec.Meta(ge=1, le=256)]

    def __call__(self, logits: Logits, prompt_ids: TokenIds, output_ids: TokenIds) -> Logits:
        ends = np.arange(self.size - 1, len(output_ids))  # Where each n-gram has its last token.
        for back in range(1, min(self.size, len(output_ids))):
            ends = ends[output_ids[ends - back] == output_ids[-back]]
        logits[output_ids[ends]] = -np.inf
        return logits
