"""What OpenAI's two routes share: sending a generation's events whole or as a stream."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import aclosing
from typing import ClassVar, NotRequired, TypedDict

from aiohttp import web
from msgspec import UnsetType

from draftmesh.services.gateway.api.answers import Envelope
from draftmesh.services.gateway.api.fields import ServedTier
from draftmesh.services.gateway.api.requests import BaseRequest, StreamOptions
from draftmesh.services.gateway.api.sse import EventStream, StreamFormat, event
from draftmesh.services.gateway.api.state import generate, model_of
from draftmesh.services.gateway.api.usage import metrics_of, usage_of
from draftmesh.services.gateway.generate import Result
from draftmesh.services.gateway.generation.events import Admitted, Output
from draftmesh.services.gateway.generation.request import Generation
from draftmesh.shared.error_body import envelope_of
from draftmesh.shared.responses import json_response
from draftmesh.shared.traffic import ERROR_EVENT

_DONE = b"data: [DONE]\n\n"
STREAM = StreamFormat(error=lambda error: event(envelope_of(error)) + _DONE)
# Formatting more logprobs than this, as for an echoed prompt, would stall other streams, so a thread does it.
_INLINE_LOGPROBS = 256


class _Head(TypedDict):
    id: str
    created: int
    model: str
    service_tier: NotRequired[ServedTier | UnsetType]


class Reply(ABC):
    """A subclass formats its route's choices."""

    id_prefix: ClassVar[str]

    def __init__(self, request: web.Request, generation: Generation) -> None:
        self.generation = generation
        self.token_bytes = model_of(request).generator.token_bytes
        model = model_of(request).name
        self.head = _Head(id=self.id_prefix + secrets.token_hex(16), created=int(time.time()), model=model)
        self._request = request

    @abstractmethod
    def whole(self, outputs: Sequence[Output]) -> Envelope:
        """Formats the answer of a request that does not stream. Each of `outputs` is all of one choice."""

    @abstractmethod
    def chunk(self, outputs: Sequence[Output]) -> Envelope: ...

    async def send(self, body: BaseRequest, arrived_s: float) -> web.StreamResponse:
        self.head["service_tier"] = body.served_tier
        result = await generate(self._request, self.generation, arrived_s)
        async with aclosing(result.events):
            return await (
                self._stream(result, body.stream_options or StreamOptions()) if body.stream else self._buffer(result)
            )

    async def _buffer(self, result: Result) -> web.Response:
        outputs = [Output(choice.index, is_first=True) for choice in result.choices]
        async for output in result.events:
            if isinstance(output, Output):
                outputs[output.choice].extend(output)
        is_large = sum(len(output.scored) for output in outputs) > _INLINE_LOGPROBS
        body = await asyncio.to_thread(self.whole, outputs) if is_large else self.whole(outputs)
        return json_response(self._with_totals(body, result))

    async def _stream(self, result: Result, options: StreamOptions) -> web.StreamResponse:
        stream = EventStream(self._request)
        self._request[ERROR_EVENT] = STREAM.error
        async with stream.kept_alive():
            async for output in result.events:
                if isinstance(output, Admitted):
                    await stream.open()
                # A choice's first output is sent even if it is empty, because clients time the first token by it.
                elif output.is_first or output.parts or output.sources or output.scored or output.finish_reason:
                    is_large = len(output.scored) > _INLINE_LOGPROBS
                    chunk = await asyncio.to_thread(self.chunk, [output]) if is_large else self.chunk([output])
                    if options.include_usage:
                        chunk.usage = usage_of(result, self.generation.n) if options.continuous_usage_stats else None
                    await stream.send(event(chunk))
        totals = event(self._with_totals(self.chunk([]), result)) if options.include_usage else b""
        await stream.response.write_eof(totals + _DONE)
        return stream.response

    def _with_totals(self, body: Envelope, result: Result) -> Envelope:
        body.usage, body.metrics = usage_of(result, self.generation.n), metrics_of(result)
        return body
