"""Grammars as token masks, by llguidance."""

import threading
from collections import OrderedDict

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.runners.batch import Floats
from draftmesh.services.worker.sampling.grammar_errors import unenforceable
from draftmesh.services.worker.sampling.plain_tags import with_plain_tags_as_text
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.wire import MAX_GRAMMAR_CHARS, Grammar

_TRIAL_TOKENS = 3
_KEPT_GRAMMARS = 8
# llguidance's defaults bound the effort of compiling and of each mask. `max_lexer_states` bounds a request's memory.
_LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)


class GrammarState:
    """One request's place in its grammar. It is the sampler's `TokenMask`, and advises the drafting.

    If the grammar becomes too costly in the middle of the output, the request fails. With `fail_open`, a mask that
    allows every token, it goes on under that mask instead.
    """

    def __init__(self, matcher: LLMatcher, param: str, fail_open: bytes | None = None) -> None:
        self._fail_open = fail_open
        self._matcher = matcher
        self._param = param
        self._bitmask: bytes | None = None
        self._check(self._matcher)
        # Looking ahead spends a matcher's limits and fills its caches. Drafts use a copy, so that they cannot change a
        # mask.
        self._draft_matcher = matcher.deep_copy()

    def apply(self, logits: Floats) -> None:
        mask = np.frombuffer(self.bitmask(), np.uint8)
        np.putmask(logits, np.unpackbits(~mask, count=len(logits), bitorder="little").view(bool), -np.inf)

    def bitmask(self) -> bytes:
        if self._bitmask is None:
            self._bitmask = self._matcher.compute_bitmask()
        self._check(self._matcher)
        return self._fail_open if self._fail_open and self._matcher.is_error() else self._bitmask

    def bitmasks_after(self, paths: list[list[int]]) -> list[bytes | None]:
        masks: list[bytes | None] = []
        for path in paths:
            if path:
                ahead = self._draft_matcher.deep_copy()  # After a rollback, llguidance may repeat the last path's mask.
                ahead.consume_tokens(path)
                mask = ahead.compute_bitmask()
                masks.append(None if ahead.is_error() else mask)
            else:
                try:
                    masks.append(self.bitmask())
                except DraftmeshError:  # `Sampler.take` raises the same error again when it reaches this row.
                    masks.append(None)
        return masks

    def advance(self, token: int) -> None:
        self._bitmask = None
        self._matcher.consume_token(token)
        self._draft_matcher.consume_token(token)
        self._check(self._matcher)

    def forced(self) -> list[int]:
        """Returns the tokens that the grammar forces to come next."""
        return self._draft_matcher.compute_ff_tokens()

    def allows(self, tokens: list[int]) -> bool:
        return self._draft_matcher.validate_tokens(tokens) == len(tokens)

    def try_opening(self) -> None:
        """Tries an answer's first tokens, so that too complex a grammar fails before the response has started."""
        trial = self._matcher.deep_copy()
        for _ in range(_TRIAL_TOKENS):
            allowed = np.unpackbits(np.frombuffer(trial.compute_bitmask(), np.uint8), bitorder="little")
            self._check(trial)
            trial.consume_token(int(allowed.argmax()))
            if trial.is_stopped():
                break
        self._check(trial)

    def _check(self, matcher: LLMatcher) -> None:
        if matcher.is_error() and not self._fail_open:
            raise unenforceable(self._param, matcher.get_error())


class _Compiled:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.matcher: LLMatcher | None = None


class GrammarCompiler:
    """Compiles grammars, on any thread. The first grammar takes longer, because the vocabulary is indexed for it."""

    def __init__(self, files: ModelFiles, vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._files = files
        self._vocab_size = vocab_size
        self._end_tokens = end_tokens
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._compiled: OrderedDict[tuple[str, Grammar], _Compiled] = OrderedDict()

    def start(self, grammar: Grammar, output_ids: list[int], scope: str = "") -> GrammarState | None:
        try:
            return self._start(grammar, output_ids, scope)
        except DraftmeshError:
            if grammar.optional:
                return None
            raise

    def _start(self, grammar: Grammar, output_ids: list[int], scope: str) -> GrammarState:
        """Recent grammars are cached separately for each scope, because a shared hit's latency would reveal another
        tenant's schema.
        """
        key = scope, grammar
        with self._lock:
            compiled = self._compiled.setdefault(key, _Compiled())
            self._compiled.move_to_end(key)
            if len(self._compiled) > _KEPT_GRAMMARS:
                self._compiled.popitem(last=False)
        with compiled.lock:
            compiled.matcher = compiled.matcher or self._compile_or_loosen(grammar)
            matcher = compiled.matcher.deep_copy()
        if output_ids:
            matcher.consume_tokens(output_ids)
            matcher.compute_bitmask()
        words = -(-self._vocabulary(grammar.param).vocab_size // 32)
        return GrammarState(matcher, grammar.param, b"\xff" * 4 * words if grammar.optional else None)

    def _compile_or_loosen(self, grammar: Grammar) -> LLMatcher:
        try:
            return self._compile(grammar.source, grammar.param)
        except DraftmeshError:
            if grammar.fallback is None:
                raise
        return self._compile(grammar.fallback, grammar.param)

    def _compile(self, source: str, param: str) -> LLMatcher:
        if len(source) > MAX_GRAMMAR_CHARS:
            raise DraftmeshError(f"The grammar of `{param}` exceeds {MAX_GRAMMAR_CHARS} characters.", param=param)
        matcher = LLMatcher(self._vocabulary(param), source, log_level=0, limits=_LIMITS)
        if warnings := matcher.get_grammar_warnings():  # Each warning names a constraint that would not be enforced.
            raise unenforceable(param, warnings[0])
        matcher.compute_bitmask()  # The first mask is the slowest, and it fails if the grammar is too complex.
        GrammarState(matcher, param).try_opening()
        return matcher

    def _vocabulary(self, param: str) -> LLTokenizer:
        with self._lock:
            if self._tokenizer is None:
                tokenizer = self._files.tokenizer(control_tokens=False)
                size = max(self._vocab_size, tokenizer.get_vocab_size())
                try:
                    self._tokenizer = LLTokenizer(
                        with_plain_tags_as_text(tokenizer, self._end_tokens), size, sorted(self._end_tokens) or None
                    )
                except ValueError as error:
                    message = f"`{param}` cannot be enforced with this model's tokenizer: {error}."
                    raise DraftmeshError(message, param=param) from None
            return self._tokenizer
