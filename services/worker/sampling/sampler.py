"""From rows of logits to one request's tokens, in the order that docs/reference/sampling.md gives.

Nothing is sorted. The winner among a set of tokens also wins every subset that holds it, so top-p samples first and
then adds up the mass of the likelier tokens. If that already reaches p, it samples again among them. This takes about
`1 - ln(p)` rounds, however flat the distribution is.
"""

import math
from itertools import chain
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from draftmesh.cython_ext.sampling.logits import finite_deviation, noise_key, sample_token
from draftmesh.errors import DraftmeshError
from draftmesh.processors import TokenIds
from draftmesh.services.worker.runners.base import Edits
from draftmesh.services.worker.runners.batch import Floats
from draftmesh.services.worker.sampling.logprobs import checked_argmax
from draftmesh.services.worker.sampling.processors import BUILT_IN, Allowed, GuardedProcessor
from draftmesh.shared.wire import GREEDY_BELOW, GenerateRequest, Sampling

_BAN = -100.0  # The value of `logit_bias` that bans a token.
_PENALTY_RANGE = 1e-30, 1e30  # Outside this range, penalised logits would overflow float32 and lose their order.


class TokenMask(Protocol):
    """A constraint with a state, such as a grammar. It starts after the request's `output_ids`.

    The mask sees only accepted tokens, so it never rolls back. A `DraftmeshError` fails its request alone.
    """

    def apply(self, logits: Floats, /) -> None:
        """Sets the logits of the tokens that may not come next to -inf."""

    def bitmask(self) -> bytes:
        """Returns a mask with one bit for each token that may come next."""

    def bitmasks_after(self, paths: list[list[int]], /) -> list[bytes | None]:
        """Returns the bitmask after each path, or None where it cannot be computed. This never raises."""

    def advance(self, token: int, /) -> None: ...


class Sampler:
    """Samples one request's tokens.

    A token depends on its logits, the request and the tokens before it, and never on drafts, the batch or the worker.
    """

    def __init__(
        self,
        request: GenerateRequest,
        end_tokens: frozenset[int] = frozenset(),
        allowed: Allowed = BUILT_IN,
        mask: TokenMask | None = None,
        suppressed: frozenset[int] = frozenset(),
    ) -> None:
        """`suppressed` are the tokens that the model's own files ban. No `logit_bias` brings one back."""
        settings = request.sampling
        biases = settings.logit_bias | dict.fromkeys(suppressed, _BAN)
        self.stop_tokens = frozenset(request.stop_token_ids) | (frozenset() if request.ignore_eos else end_tokens)
        self._request = request
        self._mask = mask
        self._processors = [GuardedProcessor(call, allowed) for call in settings.logits_processors]
        self._early_bans = np.array([*end_tokens, *request.stop_token_ids], np.intp)
        self._biased = np.array(list(biases), np.intp)
        self._biases = np.array([-np.inf if bias <= _BAN else bias for bias in biases.values()], np.float32)
        self._repetition = np.float32(np.clip(settings.repetition_penalty, *_PENALTY_RANGE))
        self._counts_output = bool(settings.frequency_penalty or settings.presence_penalty)
        self._adjusts = bool(
            biases or self._repetition != 1 or self._counts_output or self._processors or mask is not None
        )
        self.needs_logits = bool(self._processors or request.logprobs is not None or request.prompt_logprobs)
        """Whether the host must sample from the logits.

        If not, the device may sample. This depends on the request alone, so drafts cannot change it.
        """
        self._position = len(request.output_ids)
        self._tokens = np.empty(len(request.prompt_ids) + request.max_tokens, np.int32)
        self._tokens[: len(request.prompt_ids) + self._position] = request.prompt_ids + request.output_ids

    def sample(self, logits: Floats) -> int:
        """Samples the next token and takes it as output. `logits` stay as they are."""
        request = self._request
        likeliest = checked_argmax(logits)
        if self._adjusts or self._position < request.min_tokens:
            logits = self._adjusted(logits.copy())
            likeliest = int(logits.argmax())
            if logits[likeliest] == -np.inf:
                raise self._all_banned()
        key = noise_key(request.seed, request.sample_index, self._position)
        return self._append(choose(logits, likeliest, request.sampling, key))

    def take(self, token: int, largest_logit: float) -> int:
        """Accepts a device's sample as output, and fails in the same cases as `sample`."""
        if self._mask is not None:
            # Computing a mask spends the grammar's limits. It is computed here too, so that the limits run out at the
            # same token with and without drafts.
            self._mask.bitmask()
        if token < 0 and largest_logit == -np.inf:
            raise self._all_banned()
        if token < 0:
            raise DraftmeshError("The model produced logits that are not finite.", status=500)
        return self._append(token)

    def edits(self, paths: list[list[int]]) -> Edits | None:
        """Describes for a device what `_adjusted` would do after each of `paths`.

        Returns None if no logit would change.
        """
        request, start = self._request, len(self._request.prompt_ids)
        banned_for = request.min_tokens - self._position
        if not self._adjusts and banned_for <= 0:
            return None
        history, settings = self._tokens[: start + self._position], request.sampling
        seen = np.unique(history if self._repetition != 1 else history[start:] if self._counts_output else history[:0])
        varying = np.array(sorted({*chain(*paths), *(self._early_bans if banned_for > 0 else ())}), np.intp)
        shared = np.setdiff1d(np.union1d(seen, self._biased), varying)
        output, by_token = np.sort(history[start:]), np.argsort(self._biased)

        def values(tokens: NDArray[np.integer], drafted: NDArray[np.integer]) -> Floats:
            """`drafted` is [row, token], and counts how often the token occurs in the row's path."""
            counts = np.searchsorted(output, tokens, "right") - np.searchsorted(output, tokens) + drafted
            table = np.zeros((*drafted.shape, 3), np.float32)
            is_biased = np.isin(tokens, self._biased)
            table[:, is_biased, 0] = self._biases[
                by_token[np.searchsorted(self._biased, tokens[is_biased], sorter=by_token)]
            ]
            table[..., 1] = np.where(np.isin(tokens, seen) | (drafted > 0), self._repetition, 1)
            table[..., 2] = np.where(counts > 0, counts * settings.frequency_penalty + settings.presence_penalty, 0)
            return table

        drafted = np.array([(varying[:, None] == np.array(path, np.intp)).sum(1) for path in paths])
        varying_values = values(varying, drafted)
        is_early = np.array([len(path) < banned_for for path in paths])
        varying_values[is_early[:, None] & np.isin(varying, self._early_bans), 2] = np.inf
        return Edits(
            shared_tokens=shared,
            shared_values=values(shared, np.zeros((1, len(shared)), np.intp))[0],
            varying_tokens=varying,
            varying_values=varying_values,
            masks=[] if self._mask is None else self._mask.bitmasks_after(paths),
        )

    def _append(self, token: int) -> int:
        self._tokens[len(self._request.prompt_ids) + self._position] = token
        self._position += 1
        if self._mask is not None:
            self._mask.advance(token)
        return token

    def _all_banned(self) -> DraftmeshError:
        return DraftmeshError(
            f"No token is left at output position {self._position}: logit_bias, logits_processors, "
            "min_tokens, the output format and the model's suppress_tokens together ban them all."
        )

    def _adjusted(self, logits: Floats) -> Floats:
        settings, start = self._request.sampling, len(self._request.prompt_ids)
        history: TokenIds = self._tokens[: start + self._position]
        history.flags.writeable = False
        logits[self._biased] += self._biases
        if self._repetition != 1:
            seen = logits[history]
            logits[history] = np.where(seen > 0, seen / self._repetition, seen * self._repetition)
        if self._counts_output:
            tokens, counts = np.unique(history[start:], return_counts=True)
            logits[tokens] -= (counts * settings.frequency_penalty + settings.presence_penalty).astype(np.float32)
        for processor in self._processors:
            logits = processor(logits, history[:start], history[start:])
        if self._position < self._request.min_tokens:
            logits[self._early_bans] = -np.inf
        if self._mask is not None:
            self._mask.apply(logits)
        return logits


def choose(logits: Floats, likeliest: int, settings: Sampling, key: int) -> int:
    """Applies the sampler's filters, and samples a token. `likeliest` is the argmax, whose logit must be finite."""
    if settings.temperature < GREEDY_BELOW:
        return likeliest
    largest = float(logits[likeliest])
    cutoff = -math.inf
    if settings.top_n_sigma > 0:
        cutoff = largest - settings.top_n_sigma * finite_deviation(logits, largest)
    if 0 < settings.top_k < len(logits):
        cutoff = max(cutoff, float(np.partition(logits, -settings.top_k)[-settings.top_k]))
    return sample_token(logits, likeliest, cutoff, settings.temperature, settings.top_p, settings.min_p, key)
