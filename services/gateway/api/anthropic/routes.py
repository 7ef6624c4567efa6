"""/v1/messages and its count of tokens."""

import secrets
import time
from collections.abc import Iterator
from typing import Literal

import msgspec
from aiohttp import web
from msgspec import UNSET, UnsetType

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.anthropic.request import CountTokensRequest, MessagesRequest
from draftmesh.services.gateway.api.blocks import Block, BlockReply
from draftmesh.services.gateway.api.body import read_request
from draftmesh.services.gateway.api.sse import StreamFormat, event
from draftmesh.services.gateway.api.state import model_of, tenant_of
from draftmesh.services.gateway.generation.messages import Json
from draftmesh.shared.responses import json_response

PATH = "/v1/messages"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_Tier = Literal["priority", "standard", "batch"]
_TIERS: dict[object, _Tier] = {"priority": "priority", "default": "standard", "flex": "batch"}
_PING: Json = {"type": "ping"}
_SIGNATURE = "unsigned"  # Clients drop a thinking block that has no signature.

routes = web.RouteTableDef()


class MessageUsage(msgspec.Struct):
    """`input_tokens` leaves out those that were read from the cache."""

    input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int
    cache_creation_input_tokens: int = 0
    service_tier: _Tier | UnsetType = UNSET


class AnthropicMessage(msgspec.Struct, kw_only=True):
    id: str
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[Json]
    stop_reason: str | None
    stop_sequence: str | None
    usage: MessageUsage


class TokenCount(msgspec.Struct):
    input_tokens: int


def error_body(error: DraftmeshError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    # Claude Code compacts its conversation when it reads these words.
    message = f"prompt is too long: {error}" if error.code == "context_length_exceeded" else str(error)
    return {"type": "error", "error": {"type": kind, "message": message}}


_STREAM = StreamFormat(error=lambda error: event(error_body(error), "error"), ping=lambda: event(_PING, "ping"))


@routes.post(PATH)
async def create_message(request: web.Request) -> web.StreamResponse:
    arrived_s = time.monotonic()
    body = await read_request(request, MessagesRequest, _STREAM)
    generation = body.generation(
        await body.chat().resolve(request),
        tenant_of(request),
        max_tokens=body.max_tokens,
        stops=body.stop_sequences,
        json_schema=body.schema(),
    )
    return await _MessageReply(request, body).send(generation, arrived_s, stream=body.stream)


@routes.post(f"{PATH}/count_tokens")
async def count_tokens(request: web.Request) -> web.Response:
    body = await read_request(request, CountTokensRequest)
    prompt = await model_of(request).generator.encode_chat(await body.chat().resolve(request), speculation=False)
    return json_response(TokenCount(len(prompt.ids)))


class _MessageReply(BlockReply):
    def __init__(self, request: web.Request, body: MessagesRequest) -> None:
        super().__init__(request)
        self._tier = _TIERS.get(body.served_tier, UNSET)
        self._id = f"msg_{secrets.token_hex(16)}"

    def whole(self) -> AnthropicMessage:
        [choice] = self.result.choices
        stop = choice.stop_string if self.finish_reason == "stop" else ""
        return AnthropicMessage(
            id=self._id,
            model=self.model,
            content=list(map(_content, self.blocks)),
            stop_reason="stop_sequence" if stop else _STOP_REASONS.get(self.finish_reason or ""),
            stop_sequence=stop or None,
            usage=MessageUsage(
                self.result.prompt_tokens - choice.cached_tokens,
                choice.cached_tokens,
                len(choice.output_ids),
                service_tier=self._tier,
            ),
        )

    def started(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def extended(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield {
                "type": "content_block_delta",
                "index": block.index,
                "delta": {"type": "signature_delta", "signature": _SIGNATURE},
            }
        yield {"type": "content_block_stop", "index": block.index}

    def finished(self) -> Iterator[Json]:
        message = self.whole()
        delta = {"stop_reason": message.stop_reason, "stop_sequence": message.stop_sequence}
        yield {"type": "message_delta", "delta": delta, "usage": message.usage}
        yield {"type": "message_stop"}

    def failed(self, error: DraftmeshError) -> Json:
        return error_body(error)

    def ping(self) -> Json:
        return _PING


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.pieces else ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.arguments}
