"""/api/chat and /api/generate."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import aclosing, suppress
from typing import Any

from aiohttp import web
from msgspec import Raw

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.answers import TokenLogprob
from draftmesh.services.gateway.api.body import find_model, hold_model, read_fields
from draftmesh.services.gateway.api.logprobs import chat_logprobs
from draftmesh.services.gateway.api.ollama.answers import (
    OllamaAnswer,
    OllamaChatLine,
    OllamaGenerateLine,
    OllamaLine,
    error_body,
    nanoseconds,
)
from draftmesh.services.gateway.api.ollama.keep_alive import unload
from draftmesh.services.gateway.api.ollama.messages import OllamaFunctionCall, OllamaToolCall
from draftmesh.services.gateway.api.ollama.requests import OllamaChatRequest, OllamaGenerateRequest, OllamaRequest
from draftmesh.services.gateway.api.sse import EventStream, StreamFormat, json_line
from draftmesh.services.gateway.api.state import generate, model_of
from draftmesh.services.gateway.generate import Result
from draftmesh.services.gateway.generation.events import Admitted, Output, ToolCallDelta
from draftmesh.services.gateway.generation.messages import read_object
from draftmesh.shared.responses import json_response
from draftmesh.shared.traffic import ERROR_EVENT

NDJSON = "application/x-ndjson"

routes = web.RouteTableDef()


@routes.post("/api/chat")
async def chat(request: web.Request) -> web.StreamResponse:
    arrived_s = time.monotonic()
    return await _ChatReply(request, await read_fields(request, OllamaChatRequest), arrived_s).send()


@routes.post("/api/generate")
async def complete(request: web.Request) -> web.StreamResponse:
    arrived_s = time.monotonic()
    return await _GenerateReply(request, await read_fields(request, OllamaGenerateRequest), arrived_s).send()


class _Reply(ABC):
    """A subclass gives its route's lines."""

    def __init__(self, request: web.Request, body: OllamaRequest, arrived_s: float) -> None:
        self._request, self._body = request, body
        self._arrived_s = self._loaded_s = self._first_output_s = arrived_s
        self._lost_messages = False

    @abstractmethod
    def line(self, output: Output, **fields: Any) -> OllamaLine: ...

    def last_fields(self, result: Result) -> dict[str, Any]:
        """Returns the fields that only this route's last line has."""
        return {}

    async def send(self) -> web.StreamResponse:
        request, body = self._request, self._body
        if body.is_empty:
            return json_response(self._line(done=True, done_reason=await self._load_or_unload()))
        await find_model(request, body.model, body.task)
        stream_format = StreamFormat(error=_error_line, ping=self._ping, content_type=NDJSON)
        await hold_model(request, body.keep_alive_s, stream_format if body.stream else None)
        self._loaded_s = time.monotonic()
        input, self._lost_messages = await body.fit(request)
        result = await generate(request, body.to_generation(input, request), self._arrived_s)
        async with aclosing(result.events):
            return await (self._stream(result) if body.stream else self._buffer(result))

    async def _load_or_unload(self) -> str:
        request, body = self._request, self._body
        if body.keep_alive_s != 0:
            await find_model(request, body.model, body.task)
            await hold_model(request, body.keep_alive_s)
            return "load"
        await find_model(request, body.model)
        return "unload" if await unload(request) else "stop"

    async def _buffer(self, result: Result) -> web.Response:
        whole = Output(0, is_first=True)
        async for output in result.events:
            if isinstance(output, Output):
                self._note_time(output)
                whole.extend(output)
        totals = self._totals(result)
        line = await asyncio.to_thread(self._line, whole, **totals) if whole.scored else self._line(whole, **totals)
        return json_response(line)

    async def _stream(self, result: Result) -> web.StreamResponse:
        """Ollama sends a call whole, so calls wait for the end. Many clients read no text from the last line."""
        stream, calls = EventStream(self._request, NDJSON), Output(0, is_first=False)
        self._request[ERROR_EVENT] = _error_line
        async with stream.kept_alive(self._ping):
            async for output in result.events:
                if isinstance(output, Admitted):
                    await stream.open()
                    continue
                self._note_time(output)
                calls.parts += [part for part in output.parts if isinstance(part, ToolCallDelta)]
                output.parts = [part for part in output.parts if not isinstance(part, ToolCallDelta)]
                if output.parts or output.scored:
                    await stream.send(json_line(self._line(output, done=False)) + b"\n")
        lines = [self._line(calls, done=False)] if calls.parts else []
        lines.append(self._line(**self._totals(result)))
        await stream.response.write_eof(b"".join(json_line(line) + b"\n" for line in lines))
        return stream.response

    def _ping(self) -> bytes:
        """A keep-alive is a line with no text, since Ollama's own clients fail on a blank line."""
        return json_line(self._line(done=False)) + b"\n"

    def _line(self, output: Output | None = None, **fields: Any) -> OllamaLine:
        output, model = output or Output(0, is_first=False), model_of(self._request)
        logprobs: list[TokenLogprob] = []
        if output.scored:
            logprobs = chat_logprobs(model.generator.token_bytes, output.scored).content
        return self.line(output, model=self._body.model or model.name, logprobs=logprobs, **fields)

    def _note_time(self, output: Output) -> None:
        if output.is_first:
            self._first_output_s = time.monotonic()

    def _totals(self, result: Result) -> dict[str, Any]:
        [choice], now_s = result.choices, time.monotonic()
        return self.last_fields(result) | {
            "done": True,
            "done_reason": choice.finish_reason,
            "truncated": self._lost_messages or result.truncated,
            "total_duration": nanoseconds(now_s - self._arrived_s),
            "load_duration": nanoseconds(self._loaded_s - self._arrived_s),
            "prompt_eval_count": result.prompt_tokens,
            "prompt_eval_duration": nanoseconds(self._first_output_s - self._loaded_s),
            "eval_count": len(choice.output_ids),
            "eval_duration": nanoseconds(now_s - self._first_output_s),
        }


class _ChatReply(_Reply):
    def line(self, output: Output, **fields: Any) -> OllamaChatLine:
        calls = list(_complete_calls(output))
        answer = OllamaAnswer(role="assistant", content=output.text, thinking=output.reasoning, tool_calls=calls)
        return OllamaChatLine(message=answer, **fields)


class _GenerateReply(_Reply):
    _body: OllamaGenerateRequest

    def line(self, output: Output, **fields: Any) -> OllamaGenerateLine:
        return OllamaGenerateLine(response=output.text, thinking=output.reasoning, **fields)

    def last_fields(self, result: Result) -> dict[str, Any]:
        return {} if self._body.raw else {"context": [*result.prompt_ids[0], *result.choices[0].output_ids]}


def _complete_calls(output: Output) -> Iterator[OllamaToolCall]:
    """A call that was cut short is left out, because its arguments are no object and a client would run it."""
    for call in output.tool_calls:
        with suppress(DraftmeshError):
            read_object(call.arguments, "", "")
            yield OllamaToolCall(OllamaFunctionCall(call.name, Raw(_on_one_line(call.arguments)), call.index), call.id)


def _on_one_line(json: str) -> str:
    """A string in valid JSON holds no line end, so any is white space between its tokens."""
    return json.replace("\n", " ").replace("\r", " ")


def _error_line(error: DraftmeshError) -> bytes:
    return json_line(error_body(error)) + b"\n"
