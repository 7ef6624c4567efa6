"""Grammars as token masks, by llguidance."""

import threading

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from draftmesh.services.worker.model.base import Floats
from draftmesh.shared.errors import DraftmeshError
from draftmesh.shared.model_files import ModelFiles
from draftmesh.shared.wire import Grammar

_MAX_SOURCE_CHARS = 2 << 20  # Above anything that the gateway's limits on schemas let through.
_MAX_CAUSE_CHARS = 300
_TRIAL_TOKENS = 3
# The library's defaults bound the effort of compiling and of each mask. This one bounds a request's memory.
_LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)


class GrammarState:
    """One request's place in its grammar. It is the sampler's `TokenMask`, and advises the drafting."""

    def __init__(self, matcher: LLMatcher, param: str) -> None:
        self._matcher = matcher
        self._param = param
        self._check(self._matcher)
        # Looking ahead spends a matcher's limits and fills its caches, so drafts get their own and change no mask.
        self._scout = matcher.deep_copy()

    def apply(self, logits: Floats) -> None:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check(self._matcher)
        np.putmask(logits, np.unpackbits(~mask, count=len(logits), bitorder="little").view(bool), -np.inf)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._scout.consume_token(token)
        self._check(self._matcher)

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        return self._scout.compute_ff_tokens()

    def allows(self, tokens: list[int]) -> bool:
        return self._scout.validate_tokens(tokens) == len(tokens)

    def try_opening(self) -> None:
        """Fails now, before any header, if the grammar is too complex within the first tokens of one answer."""
        trial = self._matcher.deep_copy()
        for _ in range(_TRIAL_TOKENS):
            allowed = np.unpackbits(np.frombuffer(trial.compute_bitmask(), np.uint8), bitorder="little")
            self._check(trial)
            trial.consume_token(int(allowed.argmax()))
            if trial.is_stopped():
                break
        self._check(trial)

    def _check(self, matcher: LLMatcher) -> None:
        if matcher.is_error():
            cause = " ".join(matcher.get_error().split("\n")[0].split())[:_MAX_CAUSE_CHARS].rstrip(".")
            raise DraftmeshError(f"`{self._param}` cannot be enforced: {cause}.", param=self._param)


class GrammarCompiler:
    """Any thread may use it. The first grammar pays for indexing the vocabulary."""

    def __init__(self, files: ModelFiles, vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._files = files
        self._vocab_size = vocab_size
        self._end_tokens = end_tokens
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    def start(self, grammar: Grammar, output_ids: list[int]) -> GrammarState:
        param = grammar.param
        if len(grammar.source) > _MAX_SOURCE_CHARS:
            raise DraftmeshError(f"The grammar of `{param}` exceeds {_MAX_SOURCE_CHARS} characters.", param=param)
        matcher = LLMatcher(self._vocabulary(param), grammar.source, log_level=0, limits=_LIMITS)
        if warnings := matcher.get_grammar_warnings():  # Each is about something that would go unenforced.
            raise DraftmeshError(f"`{param}` cannot be enforced: {warnings[0][:_MAX_CAUSE_CHARS]}.", param=param)
        matcher.consume_tokens(output_ids)
        matcher.compute_bitmask()  # The first mask is the slowest, and it fails if the grammar is too complex.
        state = GrammarState(matcher, param)
        if not output_ids:
            state.try_opening()
        return state

    def _vocabulary(self, param: str) -> LLTokenizer:
        with self._lock:
            if self._tokenizer is None:
                tokenizer = self._files.tokenizer(control_tokens=False)
                size = max(self._vocab_size, tokenizer.get_vocab_size())
                try:
                    self._tokenizer = LLTokenizer(tokenizer.to_str(), size, sorted(self._end_tokens) or None)
                except ValueError as error:
                    message = f"`{param}` cannot be enforced with this model's tokenizer: {error}."
                    raise DraftmeshError(message, param=param) from None
            return self._tokenizer
