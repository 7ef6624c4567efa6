"""Choices as they stand, turned into responses and stream events."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar, TypedDict

import msgspec
from msgspec import UNSET

from draftmesh.services.gateway.answering.call_parser import CallParser
from draftmesh.services.gateway.answering.choice import Choice, DraftTally, Piece
from draftmesh.services.gateway.answering.logprobs import Speller
from draftmesh.services.gateway.answering.responses import (
    AssistantMessage,
    CallPiece,
    ChatChoice,
    ChatChunkChoice,
    ChatCompletion,
    ChatCompletionChunk,
    ChatFinishReason,
    ChatLogprobs,
    Completion,
    CompletionChoice,
    CompletionDetails,
    Delta,
    Envelope,
    Outcome,
    PromptDetails,
    RequestMetrics,
    SpeculativeDecoding,
    Usage,
)
from draftmesh.services.gateway.asking.messages import CalledFunction, ToolCall
from draftmesh.services.gateway.asking.schema import BaseRequest, StreamOptions
from draftmesh.services.gateway.asking.tools import ToolUse
from draftmesh.shared.wire import SOURCES

DONE = b"data: [DONE]\n\n"
_UNICODE_LINE_ENDS = "\x85\u2028\u2029"  # JSON allows them unescaped, but clients that use str.splitlines cut there.

Parts = Iterable[tuple[Choice, Piece]]


def event(body: object) -> bytes:
    data = msgspec.json.encode(body)
    if not data.isascii():
        for char in _UNICODE_LINE_ENDS:
            data = data.replace(char.encode(), b"\\u%04x" % ord(char))
    return b"data: %b\n\n" % data


class _Head(TypedDict):
    id: str
    created: int
    model: str


class Reply(ABC):
    """The answer to one request. A subclass says how its route wraps text."""

    id_prefix: ClassVar[str]

    def __init__(
        self,
        model: str,
        body: BaseRequest,
        prompt_tokens: int,
        choices: Sequence[Choice],
        speller: Speller,
        tools: ToolUse | None,
    ) -> None:
        self.choices = choices
        self._head = _Head(id=self.id_prefix + secrets.token_hex(16), created=int(time.time()), model=model)
        self._prompt_tokens = prompt_tokens
        self._first_samples = choices[:: body.n]
        self._options = body.stream_options or StreamOptions()
        self._speller = None if body.top_count is None else speller
        self._parsers = [CallParser(tools) for _ in choices] if tools else []
        if body.wants_sources:
            for choice in choices:
                choice.track_sources()

    def whole(self, pieces: Sequence[Piece]) -> Envelope:
        """`pieces` has all of each choice in one."""
        return self._with_totals(self._whole(zip(self.choices, pieces, strict=True)))

    def chunk(self, choice: Choice, piece: Piece) -> bytes:
        """The event for the step that `choice` has just taken."""
        body = self._chunk([(choice, piece)])
        if self._options.include_usage:
            body.usage = self._usage() if self._options.continuous_usage_stats else None
        return event(body)

    def ending(self) -> bytes:
        return event(self._with_totals(self._chunk([]))) + DONE if self._options.include_usage else DONE

    @abstractmethod
    def _whole(self, parts: Parts) -> Envelope: ...

    @abstractmethod
    def _chunk(self, parts: Parts) -> Envelope: ...

    def _with_totals(self, body: Envelope) -> Envelope:
        by_source = [choice.drafts.by_source() for choice in self.choices]
        body.usage = self._usage()
        body.metrics = RequestMetrics(
            num_steps=sum(choice.steps for choice in self.choices),
            draft_sources={name: _total([outcomes[name] for outcomes in by_source]) for name in SOURCES},
            speculative_decoding=_speculative_decoding(self.choices[0].drafts) if len(self.choices) == 1 else None,
        )
        return body

    def _usage(self) -> Usage:
        completion_tokens = sum(len(choice.output_ids) for choice in self.choices)
        predicted = _total([choice.drafts.predicted() for choice in self.choices])
        return Usage(
            prompt_tokens=self._prompt_tokens,
            completion_tokens=completion_tokens,
            total_tokens=self._prompt_tokens + completion_tokens,
            prompt_tokens_details=PromptDetails(sum(choice.cached_tokens for choice in self._first_samples)),
            completion_tokens_details=CompletionDetails(predicted.accepted, predicted.rejected),
        )


def _total(outcomes: Sequence[Outcome]) -> Outcome:
    return Outcome(sum(outcome.accepted for outcome in outcomes), sum(outcome.rejected for outcome in outcomes))


def _speculative_decoding(drafts: DraftTally) -> SpeculativeDecoding:
    steps, drafted, accepted = sum(drafts.histogram), drafts.drafted.total(), drafts.accepted.total()
    return SpeculativeDecoding(
        num_spec_steps=steps,
        num_draft_tokens=drafted,
        num_accepted_draft_tokens=accepted,
        acceptance_histogram=drafts.histogram,
        mean_acceptance_length=1 + accepted / steps if steps else 1.0,
        draft_acceptance_rate=accepted / drafted if drafted else 0.0,
    )


class CompletionReply(Reply):
    id_prefix = "cmpl-"

    def _whole(self, parts: Parts) -> Envelope:
        return Completion(**self._head, choices=[self._choice(*part) for part in parts])

    def _chunk(self, parts: Parts) -> Envelope:
        return self._whole(parts)

    def _choice(self, choice: Choice, piece: Piece) -> CompletionChoice:
        logprobs = self._speller.completion(piece.scored) if self._speller else None
        return CompletionChoice(choice.index, piece.text, logprobs, choice.finish_reason, piece.sources)


class ChatReply(Reply):
    id_prefix = "chatcmpl-"

    def _whole(self, parts: Parts) -> Envelope:
        return ChatCompletion(**self._head, choices=[self._whole_choice(*part) for part in parts])

    def _chunk(self, parts: Parts) -> Envelope:
        return ChatCompletionChunk(**self._head, choices=[self._chunk_choice(*part) for part in parts])

    def _whole_choice(self, choice: Choice, piece: Piece) -> ChatChoice:
        content, pieces, finish_reason = self._read(choice, piece)
        calls = [ToolCall(CalledFunction(p.function.name, p.function.arguments), p.id, "function") for p in pieces]
        message = AssistantMessage(content=content, tool_calls=calls or UNSET)
        return ChatChoice(choice.index, message, self._logprobs(piece), finish_reason)

    def _chunk_choice(self, choice: Choice, piece: Piece) -> ChatChunkChoice:
        content, calls, finish_reason = self._read(choice, piece)
        delta = Delta(role="assistant" if choice.steps == 1 else UNSET, content=content, tool_calls=calls or UNSET)
        return ChatChunkChoice(choice.index, delta, self._logprobs(piece), finish_reason, piece.sources)

    def _read(self, choice: Choice, piece: Piece) -> tuple[str | None, list[CallPiece], ChatFinishReason | None]:
        if not self._parsers:
            return piece.text, [], choice.finish_reason
        parser, reason = self._parsers[choice.index], choice.finish_reason
        text, calls = parser.push(piece.text, last=reason is not None)
        content = text or ("" if reason and not parser.calls else None)
        return content, calls, "tool_calls" if reason == "stop" and parser.called else reason

    def _logprobs(self, piece: Piece) -> ChatLogprobs | None:
        return self._speller.chat(piece.scored) if self._speller else None
