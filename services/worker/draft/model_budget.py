"""Deciding at which nodes a draft model or an MTP head is worth its time.

A draft model or an MTP head is asked at one node at a time, and the tree is drafted again after each answer. Its eight
likeliest tokens enter the mixture as three levels, from sharp to flat, so the mixture learns how far to trust it. Under
a temperature they are ranked with the sampler's own noise for that position, so the guesses follow the samples.

A pass is run at the node where it would add most to what the text has drafted, and only if that outweighs its measured
time. The expected gain comes from its recent hit rates, so a model that guesses badly is given up and tried again now
and then. It never runs in a step that reads a prompt.

A draft model reads a text's first 4 and last 256 tokens, and catches up only once it is worth running. It follows up to
32 requests. An MTP head scores the first 49,152 tokens of the vocabulary.
"""

import math
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from draftmesh.cython_ext.sampling.logits import likeliest_tokens, noise, noise_key
from draftmesh.services.worker.draft.proposers import MAX_PATH, Proposer
from draftmesh.services.worker.draft.step_cost import StepCost
from draftmesh.services.worker.draft.tree import Tree
from draftmesh.services.worker.runners.batch import Floats
from draftmesh.services.worker.sampling.sampler import choose
from draftmesh.services.worker.sequence import Sequence
from draftmesh.services.worker.settings import PROPOSER_ROWS
from draftmesh.shared.wire import GREEDY_BELOW

_CANDIDATES = 8
_FIXED_PASSES = 3
# There is one prior for each fifth of the proposer's confidence in its best guess.
_PRIOR_HIT_RATES = (0.2, 0.4, 0.55, 0.7, 0.95)
_PRIOR_GUESSES = (1.0, 3.0, 3.0, 3.0, 6.0)
# The hit counts decay by this factor at each step, so a proposer that was given up is tried again now and then.
_DECAY = 0.995
_SPEED_UP_RATE = 0.1
_PAYBACK_STEPS = 4.0
_MOST_SAVED = 0.5  # After a pass, a request keeps at most this many tokens of `missed` gain toward the next catch-up.


class Guess(NamedTuple):
    """The proposer's likeliest tokens after `path`, best first."""

    path: list[int]
    tokens: list[int]
    logits: list[float]


class Candidate(NamedTuple):
    """A node of a draft tree at which the proposer could run."""

    gain: float
    """The number of output tokens that running the proposer at this node is expected to add."""
    path: list[int]


@dataclass
class RequestState:
    """What the budget remembers about one request."""

    guesses: list[Guess] = field(default_factory=list)
    """The guesses made in the current step."""
    missed: float = 0.0
    """The tokens that the proposer would have gained lately, if it had caught up on the request's text."""


class ModelBudget:
    """Runs the proposer where that pays. Without a `cost`, it runs a fixed number of times in each step."""

    def __init__(self, proposer: Proposer, cost: StepCost | None) -> None:
        self.proposer = proposer
        self.passes = 0
        self._cost = cost
        self._states: dict[Sequence, RequestState] = {}
        self._guesses = np.zeros(len(_PRIOR_GUESSES))
        self._hits = np.zeros(len(_PRIOR_GUESSES))
        self._speed_up = 1.0
        self._step_tokens = self._step_sequences = 0

    def run(self, trees: dict[Sequence, Tree], least: float, plain_rate: float) -> dict[Sequence, Guess]:
        """Runs one pass of the proposer for the requests that gain from it, and returns their guesses, if any.

        `least` is the break-even score of a node, and `plain_rate` the tokens per second, both without drafts.
        """
        price, rate = least * self._speed_up, plain_rate * self._speed_up
        paths: dict[Sequence, list[int]] = {}
        rows, gain = 0, 0.0
        for sequence, tree in trees.items():
            state = self._states.setdefault(sequence, RequestState())
            candidate = self._best_candidate(sequence, tree, state, price)
            own_rows = self.proposer.rows(sequence, candidate.path) if candidate else 0
            if (
                candidate
                and 0 < own_rows <= PROPOSER_ROWS - rows
                and self._pays(state, candidate, own_rows, len(trees), rate)
            ):
                paths[sequence], rows, gain = candidate.path, rows + own_rows, gain + candidate.gain
        if not paths or (self._cost and gain < rate * self._cost.rows_s(len(paths))):
            return {}
        started = time.perf_counter()
        logits = self.proposer.logits(paths)
        guesses = {}
        for (sequence, path), row in zip(paths.items(), logits, strict=True):
            guesses[sequence] = _as_sampled(sequence, path, row)
            self._states[sequence].guesses.append(guesses[sequence])
            self._states[sequence].missed = min(self._states[sequence].missed, _MOST_SAVED)
        self.passes += 1
        if self._cost:
            self._cost.observe(rows, 0, time.perf_counter() - started)
        return guesses

    def accept(self, sequence: Sequence, tokens: list[int]) -> None:
        """Updates the hit rates by comparing the step's guesses with the `tokens` that it output."""
        self._step_tokens += len(tokens)
        self._step_sequences += 1
        guesses = state.guesses if (state := self._states.get(sequence)) else []
        for path, best, logits in guesses:
            if best and tokens[: len(path)] == path and len(tokens) > len(path):
                confidence = 1 / sum(math.exp(logit - logits[0]) for logit in logits)
                band = min(int(confidence * len(self._hits)), len(self._hits) - 1)
                self._guesses[band] += 1
                self._hits[band] += best[0] == tokens[len(path)]
        guesses.clear()

    def observe(self, seconds: float, plain_s: float) -> None:
        """Learns from a step that would have taken `plain_s` without drafts."""
        if self._step_sequences:
            speed_up = self._step_tokens / self._step_sequences * plain_s / seconds
            self._speed_up += _SPEED_UP_RATE * (max(speed_up, 0.5) - self._speed_up)
        self._step_tokens = self._step_sequences = 0
        self._guesses *= _DECAY
        self._hits *= _DECAY

    def close(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)
        self.proposer.close(sequence)

    def _best_candidate(self, sequence: Sequence, tree: Tree, state: RequestState, price: float) -> Candidate | None:
        """Returns the node at which the proposer would add most to what the text sources have drafted."""
        asked = [guess.path for guess in state.guesses]
        if not sequence.is_decoding or len(asked) == (MAX_PATH if self._cost else _FIXED_PASSES):
            return None
        depth = min(MAX_PATH, sequence.request.max_tokens - sequence.output_length - 1)
        chances = [min(1.0, score * sequence.acceptance_ratio) for score in tree.scores]
        best_child = dict(zip(reversed(tree.parents), reversed(chances), strict=True))
        candidates = []
        for node, (path, path_probability) in enumerate(zip([[], *tree.paths()], [1.0, *chances], strict=True), -1):
            is_next = path[:-1] == asked[-1] if asked else not path
            if (
                path_probability > price
                and len(path) < depth
                and path not in asked
                and (is_next or self.proposer.can_skip)
            ):
                # The text sources' best child already earns this share of what the node can yield.
                earned = max(0.0, best_child.get(node, 0.0) - price) / (path_probability - price)
                candidates.append(Candidate((1 - earned) * self._expected_gain(path_probability, price), path))
        return max(candidates, default=None)

    def _expected_gain(self, path_probability: float, price: float) -> float:
        """Returns the tokens that the proposer's best guess is expected to yield, less the `price` of its row."""
        guesses, hits = self._guesses + _PRIOR_GUESSES, self._hits + np.multiply(_PRIOR_GUESSES, _PRIOR_HIT_RATES)
        return float(np.maximum(0, path_probability * hits - price * guesses).sum() / guesses.sum())

    def _pays(self, state: RequestState, candidate: Candidate, rows: int, sequences: int, rate: float) -> bool:
        """Whether the candidate's gain outweighs the proposer's time.

        Catching up on unread text is accepted once the gains of a few steps would cover it.
        """
        if not self._cost:
            return True
        net = candidate.gain - rate * self._cost.rows_s(sequences) / sequences
        reading = rate * (self._cost.rows_s(rows) - self._cost.rows_s(1))
        if not state.guesses:
            state.missed = state.missed + net if net > 0 else state.missed / 2
        return net > 0 and reading <= _PAYBACK_STEPS * max(net, state.missed)


def _as_sampled(sequence: Sequence, path: list[int], logits: Floats) -> Guess:
    """Ranks tokens with the noise that the sampler will use at that position, so that guesses follow its samples."""
    request = sequence.request
    ranked = {token: float(logits[token]) for token in likeliest_tokens(logits, _CANDIDATES)}
    ranked = {token: logit for token, logit in ranked.items() if math.isfinite(logit)}
    if ranked and (temperature := request.sampling.temperature) >= GREEDY_BELOW:
        key = noise_key(request.seed, request.sample_index, sequence.output_length + len(path))
        sample = choose(logits, next(iter(ranked)), request.sampling, key)
        scores = {token: float(logits[token]) + temperature * noise(key, token) for token in (sample, *ranked)}
        # A token that outscores the sample must have been removed by the sampler's filters.
        ranked = {token: score for token, score in scores.items() if score <= scores[sample]}
    tokens = sorted(ranked, key=ranked.__getitem__, reverse=True)
    return Guess(path, tokens, [ranked[token] for token in tokens])
