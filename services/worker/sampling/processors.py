"""Loading the logit processors that the operator allows, and running them so that a fault stays with its request."""

from collections.abc import Iterable, Mapping
from importlib.metadata import entry_points
from typing import Annotated

import msgspec
import numpy as np
import structlog

from draftmesh.errors import DraftmeshError
from draftmesh.processors import Logits, LogitsProcessor, TokenIds
from draftmesh.shared.wire import ProcessorCall

_GROUP = "draftmesh.logits_processors"
_PARAM = "logits_processors"


class NoRepeatNgram(LogitsProcessor, frozen=True):
    """Bans every token that would repeat an n-gram of the output."""

    size: Annotated[int, msgspec.Meta(ge=1, le=256)]

    def __call__(self, logits: Logits, prompt_ids: TokenIds, output_ids: TokenIds) -> Logits:
        ends = np.arange(self.size - 1, len(output_ids))  # `ends` holds the index of each n-gram's last token.
        for back in range(1, min(self.size, len(output_ids))):
            ends = ends[output_ids[ends - back] == output_ids[-back]]
        logits[output_ids[ends]] = -np.inf
        return logits


class RecentPenalties(LogitsProcessor, frozen=True):
    """The penalties of llama.cpp and Ollama, which see the `last_n` tokens of prompt and output, or else all."""

    last_n: Annotated[int, msgspec.Meta(ge=1)] | None = None
    repetition: Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)] = 1.0
    presence: Annotated[float, msgspec.Meta(ge=-2, le=2)] = 0.0
    frequency: Annotated[float, msgspec.Meta(ge=-2, le=2)] = 0.0

    def __call__(self, logits: Logits, prompt_ids: TokenIds, output_ids: TokenIds) -> Logits:
        start = -self.last_n if self.last_n else 0
        tokens, counts = np.unique(np.concatenate([prompt_ids[start:], output_ids[start:]])[start:], return_counts=True)
        seen = logits[tokens]
        scaled = np.where(seen > 0, seen / self.repetition, seen * self.repetition)
        logits[tokens] = scaled - (counts * self.frequency + self.presence)
        return logits


Allowed = Mapping[str, type[LogitsProcessor]]
BUILT_IN: Allowed = {"no_repeat_ngram": NoRepeatNgram, "recent_penalties": RecentPenalties}

log = structlog.get_logger()


def load_processors(names: Iterable[str]) -> Allowed:
    """Returns the built-in processors and the named ones. No other entry point is imported."""
    return {name: _load(name) for name in names if name not in BUILT_IN} | dict(BUILT_IN)


def _load(name: str) -> type[LogitsProcessor]:
    installed = entry_points(group=_GROUP)
    targets = sorted({entry.value for entry in installed.select(name=name)})
    if not targets:
        known = ", ".join(sorted({*installed.names, *BUILT_IN}))
        raise DraftmeshError(f"No installed package registers --allow-processor {name}; installed are: {known}.")
    if len(targets) > 1:
        raise DraftmeshError(f"Several packages register --allow-processor {name}: {', '.join(targets)}.")
    try:
        kind = installed[name].load()
    except Exception as error:
        raise DraftmeshError(f"The processor {name} cannot be loaded from {targets[0]}: {error!r}.") from None
    if not (isinstance(kind, type) and issubclass(kind, LogitsProcessor)):
        raise DraftmeshError(f"The processor {name} ({targets[0]}) is not a subclass of LogitsProcessor.")
    return kind


class GuardedProcessor:
    """One entry of a request's `logits_processors`. Whatever goes wrong in it becomes a `DraftmeshError`."""

    def __init__(self, call: ProcessorCall, allowed: Allowed) -> None:
        self._name = call.name
        if call.name not in allowed:
            known = ", ".join(sorted(allowed))
            raise DraftmeshError(f"Unknown logits processor {call.name[:100]!r}; allowed are: {known}.", param=_PARAM)
        try:
            self._processor = allowed[call.name].validate(call.args)
        except Exception as error:
            reason = str(error).rstrip(".")
            raise DraftmeshError(f"Bad arguments for the processor {call.name}: {reason}.", param=_PARAM) from None

    def __call__(self, logits: Logits, prompt_ids: TokenIds, output_ids: TokenIds) -> Logits:
        try:
            # The result is copied, because the sampler writes to it and the processor may have kept a reference.
            result = np.array(self._processor(logits, prompt_ids, output_ids), np.float32)
        except (Exception, SystemExit):
            log.exception("processor failed", processor=self._name)
            raise self._fault("failed; the worker's log has the cause") from None
        if result.shape != logits.shape:
            raise self._fault(f"returned the shape {result.shape}, not {logits.shape}")
        if not result.max() < np.inf:
            raise self._fault("returned NaN or +inf")
        return result

    def _fault(self, what: str) -> DraftmeshError:
        return DraftmeshError(f"The processor {self._name} {what}.", status=500)
