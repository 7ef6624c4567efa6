"""The message in which a gateway sends finished outputs to the ingest server, and the buffer that both ends use."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, NamedTuple

import msgspec

LEARN_PATH = "/learn"
MAX_BATCH_TOKENS = 1 << 18
_ENTRY_TOKENS = 16
"""Each output counts as this many extra tokens, so that many tiny outputs cannot add up to much memory."""


class Outputs(msgspec.Struct, frozen=True):
    """The body of `POST /learn`, in msgpack."""

    tokenizer_fingerprint: str
    outputs: list[tuple[str, list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]]]
    """Pairs of a tenant and an output's token ids."""
    vocab_size: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] = 0
    """One more than the tokenizer's highest id, so that the ingest server need not read each model's tokenizer."""


class Output(NamedTuple):
    tenant: str
    packed: bytes

    @property
    def ids(self) -> "array[int]":
        return array("i", self.packed)


class RecentOutputs:
    """Distinct outputs, oldest first. Beyond `max_tokens` the oldest are dropped."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._costs: OrderedDict[Output, int] = OrderedDict()
        self._tokens = 0

    def __iter__(self) -> Iterator[Output]:
        return iter(self._costs)

    def add(self, tenant: str, ids: Sequence[int]) -> None:
        if len(ids) < 2:  # One token has no continuation to draft.
            return
        ids = ids[: self._max_tokens - _ENTRY_TOKENS]
        output = Output(tenant, array("i", ids).tobytes())
        self.remove([output])
        self._costs[output] = len(ids) + _ENTRY_TOKENS
        self._tokens += self._costs[output]
        while self._tokens > self._max_tokens:
            self._tokens -= self._costs.popitem(last=False)[1]

    def remove(self, outputs: Iterable[Output]) -> None:
        for output in outputs:
            self._tokens -= self._costs.pop(output, 0)
