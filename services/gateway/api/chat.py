"""OpenAI's /v1/chat/completions."""

import time
from collections.abc import Sequence

from aiohttp import web
from msgspec import UNSET

from draftmesh.services.gateway.api.answers import (
    AssistantMessage,
    CallPiece,
    ChatChoice,
    ChatChunkChoice,
    ChatCompletion,
    ChatCompletionChunk,
    ChatLogprobs,
    Delta,
    FunctionPiece,
)
from draftmesh.services.gateway.api.body import read_request
from draftmesh.services.gateway.api.logprobs import chat_logprobs
from draftmesh.services.gateway.api.reply import STREAM, Reply
from draftmesh.services.gateway.api.requests import ChatRequest
from draftmesh.services.gateway.api.state import tenant_of
from draftmesh.services.gateway.generation.events import Output
from draftmesh.services.gateway.generation.messages import CalledFunction, ToolCall
from draftmesh.services.gateway.generation.request import Chat, Generation

routes = web.RouteTableDef()


@routes.post("/v1/chat/completions")
async def complete_chat(request: web.Request) -> web.StreamResponse:
    arrived_s = time.monotonic()
    body = await read_request(request, ChatRequest, STREAM)
    chat = await body.chat().resolve(request)
    generation = body.to_generation(chat, body.top_logprobs if body.logprobs else None, tenant_of(request))
    return await _ChatReply(request, generation).send(body, arrived_s)


class _ChatReply(Reply):
    id_prefix = "chatcmpl-"

    def __init__(self, request: web.Request, generation: Generation) -> None:
        super().__init__(request, generation)
        self._choices_with_calls: set[int] = set()

    def whole(self, outputs: Sequence[Output]) -> ChatCompletion:
        return ChatCompletion(**self.head, choices=list(map(self._whole_choice, outputs)))

    def chunk(self, outputs: Sequence[Output]) -> ChatCompletionChunk:
        return ChatCompletionChunk(**self.head, choices=list(map(self._chunk_choice, outputs)))

    def _whole_choice(self, output: Output) -> ChatChoice:
        calls = [ToolCall(CalledFunction(call.name, call.arguments), call.id, "function") for call in output.tool_calls]
        reasoning = output.reasoning or UNSET
        message = AssistantMessage(
            content=self._content(output), reasoning_content=reasoning, reasoning=reasoning, tool_calls=calls or UNSET
        )
        return ChatChoice(output.choice, message, self._logprobs(output), output.finish_reason)

    def _chunk_choice(self, output: Output) -> ChatChunkChoice:
        calls = [
            CallPiece(call.index, FunctionPiece(call.arguments, call.name), call.id, "function" if call.id else UNSET)
            for call in output.tool_calls
        ]
        reasoning = output.reasoning or UNSET
        delta = Delta(
            role="assistant" if output.is_first else UNSET,
            content=self._content(output),
            reasoning_content=reasoning,
            reasoning=reasoning,
            tool_calls=calls or UNSET,
        )
        sources = UNSET if output.sources is None else output.sources
        return ChatChunkChoice(output.choice, delta, self._logprobs(output), output.finish_reason, sources)

    def _content(self, output: Output) -> str | None:
        """A choice that has only tool calls must have null content.

        So empty text is reported as null while calls may still come.
        """
        chat = self.generation.input
        if output.tool_calls:
            self._choices_with_calls.add(output.choice)
        may_call = isinstance(chat, Chat) and chat.tools and chat.tool_choice != "none"
        ended_without_calls = output.finish_reason and output.choice not in self._choices_with_calls
        return output.text if output.text or not may_call or ended_without_calls else None

    def _logprobs(self, output: Output) -> ChatLogprobs | None:
        return None if self.generation.logprobs is None else chat_logprobs(self.token_bytes, output.scored)
