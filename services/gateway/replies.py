"""The JSON of responses and stream events."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import msgspec

from draftmesh.services.gateway.choice import Choice
from draftmesh.services.gateway.schema import StreamOptions

Json = dict[str, object]

DONE = b"data: [DONE]\n\n"


def event(body: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)


class Reply(ABC):
    """The answer to one request. A subclass says how its route wraps text."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, prompt_tokens: int, choices: Sequence[Choice], options: StreamOptions) -> None:
        self._head = {"id": self.id_prefix + secrets.token_hex(16), "created": int(time.time()), "model": model}
        self._prompt_tokens = prompt_tokens
        self._choices = choices
        self._options = options

    def whole(self, texts: Sequence[str]) -> Json:
        choices = [_choice(c, self._whole_text(text)) for c, text in zip(self._choices, texts, strict=True)]
        return {**self._head, "object": self.whole_object, "choices": choices, **self._totals()}

    def chunk(self, choice: Choice, text: str) -> bytes:
        """The event for the step that `choice` has just taken."""
        choices = [_choice(choice, self._piece(text, first=choice.steps == 1))]
        body: Json = {**self._head, "object": self.chunk_object, "choices": choices}
        if self._options.include_usage:
            body["usage"] = self._usage() if self._options.continuous_usage_stats else None
        return event(body)

    def ending(self) -> bytes:
        if not self._options.include_usage:
            return DONE
        return event({**self._head, "object": self.chunk_object, "choices": [], **self._totals()}) + DONE

    @abstractmethod
    def _whole_text(self, text: str) -> Json: ...

    @abstractmethod
    def _piece(self, text: str, *, first: bool) -> Json: ...

    def _totals(self) -> Json:
        return {"usage": self._usage(), "metrics": self._metrics()}

    def _usage(self) -> Json:
        completion_tokens = sum(len(choice.output_ids) for choice in self._choices)
        predicted = [choice.drafts.predicted() for choice in self._choices]
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self._prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._choices[0].cached_tokens},
            "completion_tokens_details": {
                "accepted_prediction_tokens": sum(outcome.accepted for outcome in predicted),
                "rejected_prediction_tokens": sum(outcome.rejected for outcome in predicted),
            },
        }

    def _metrics(self) -> Json:
        [choice] = self._choices
        drafts = choice.drafts
        steps, drafted, accepted = sum(drafts.histogram), drafts.drafted.total(), drafts.accepted.total()
        return {
            "num_steps": choice.steps,
            "draft_sources": drafts.by_source(),
            "speculative_decoding": {
                "num_spec_steps": steps,
                "num_draft_tokens": drafted,
                "num_accepted_draft_tokens": accepted,
                "acceptance_histogram": drafts.histogram,
                "mean_acceptance_length": 1 + accepted / steps if steps else 1.0,
                "draft_acceptance_rate": accepted / drafted if drafted else 0.0,
            },
        }


def _choice(choice: Choice, text: Json) -> Json:
    return {"index": choice.index, **text, "logprobs": None, "finish_reason": choice.finish_reason}


class CompletionReply(Reply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    def _piece(self, text: str, *, first: bool) -> Json:
        return {"text": text}


class ChatReply(Reply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _piece(self, text: str, *, first: bool) -> Json:
        return {"delta": {"role": "assistant", "content": text} if first else {"content": text}}
