"""/v1/responses."""

import itertools
import json
import re
import secrets
import time
from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec
from aiohttp import web

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.blocks import Block, BlockReply
from draftmesh.services.gateway.api.body import find_model, hold_model, read_fields
from draftmesh.services.gateway.api.fields import ServedTier
from draftmesh.services.gateway.api.responses.history import History
from draftmesh.services.gateway.api.responses.request import ResponsesRequest
from draftmesh.services.gateway.api.responses.tools import Origin, ResponsesChoice, ResponsesTool, ResponsesToolbox
from draftmesh.services.gateway.api.sse import StreamFormat
from draftmesh.services.gateway.api.state import MEMORIES, tenant_of
from draftmesh.services.gateway.generation.messages import Json

_INPUT_START = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# This matches whole characters of a JSON string, where a pair of surrogates is one character.
_CHARACTERS = re.compile(
    r'(?:[^"\\]|\\["\\/bfnrt]|\\ud[89ab]\w\w\\ud[c-f]\w\w|\\u(?!d[89a-f])[0-9a-f]{4})*', re.IGNORECASE
)
# For each kind of item: the prefix of its id, what its events are named after, and their field for the whole text.
_KINDS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
    "tool_search_call": ("tsc", "", ""),  # A tool search's arguments are not streamed, but come whole with the item.
}
# OpenAI's SDK allows only a fixed set of error codes.
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}

routes = web.RouteTableDef()


class ResponseUsage(msgspec.Struct):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class Response(msgspec.Struct, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    output: list[Json]
    error: Json | None = None
    incomplete_details: Json | None
    usage: ResponseUsage | None
    previous_response_id: str | None
    store: bool
    truncation: Literal["auto", "disabled"]
    tools: list[ResponsesTool]
    tool_choice: str | ResponsesChoice
    parallel_tool_calls: bool
    service_tier: ServedTier | msgspec.UnsetType = msgspec.UNSET


@routes.post("/v1/responses")
async def create_response(request: web.Request) -> web.StreamResponse:
    arrived_s = time.monotonic()
    body = await read_fields(request, ResponsesRequest)
    await find_model(request, body.model, body.task)
    tenant = tenant_of(request)
    history = History(request.app[MEMORIES][tenant], body.previous_response_id, body.items)
    toolbox = ResponsesToolbox(body.tools)
    reply = _ResponseReply(request, body, history, toolbox.origins)
    await hold_model(request, stream=reply.while_loading() if body.stream else None)
    chat = await body.chat(history.items, toolbox).resolve(request)
    generation = body.generation(chat, tenant, max_tokens=body.token_limit, json_schema=body.schema(history.items))
    return await reply.send(generation, arrived_s, stream=body.stream)


class _CustomInput:
    """Takes a custom tool's text out of its function's arguments, as they arrive."""

    def __init__(self) -> None:
        self._held, self._has_started = "", False

    def push(self, arguments: str) -> str:
        self._held += arguments
        if not self._has_started and (start := _INPUT_START.match(self._held)):
            self._held, self._has_started = self._held[start.end() :], True
        if not (found := self._has_started and _CHARACTERS.match(self._held)):
            return ""
        self._held = self._held[found.end() :]
        return str(json.loads(f'"{found[0]}"', strict=False))


class _ResponseReply(BlockReply):
    def __init__(
        self, request: web.Request, body: ResponsesRequest, history: History, origins: dict[str, Origin]
    ) -> None:
        super().__init__(request)
        self._body, self._history, self._origins = body, history, origins
        self._memory = request.app[MEMORIES][tenant_of(request)] if body.store else None
        self._id, self._created = secrets.token_hex(16), int(time.time())
        self._numbers = itertools.count()
        self._input = _CustomInput()
        self._is_announced = False

    def while_loading(self) -> StreamFormat:
        """Clients refuse a stream that starts with any other event than `response.created`."""
        return StreamFormat(
            error=lambda error: self.encoded([*self._announcement(), self.failed(error)]),
            ping=lambda: self.encoded([*self._announcement(), self.ping()]),
        )

    def _announcement(self) -> Iterator[Json]:
        if not self._is_announced:
            self._is_announced = True
            yield {"type": "response.created", "response": self.whole()}

    def encoded(self, events: Iterable[Json]) -> bytes:
        return super().encoded(each | {"sequence_number": next(self._numbers)} for each in events)

    def _usage(self) -> ResponseUsage:
        [choice], read = self.result.choices, self.result.prompt_tokens
        written = len(choice.output_ids)
        return ResponseUsage(
            read,
            {"cached_tokens": choice.cached_tokens, "cache_write_tokens": 0},
            written,
            {"reasoning_tokens": choice.reasoning_tokens},
            read + written,
        )

    def whole(self) -> Response:
        is_cut = self.finish_reason == "length" and self._body.token_limit != 0
        return Response(
            id=f"resp_{self._id}",
            created_at=self._created,
            model=self.model,
            status="incomplete" if is_cut else "completed" if self.finish_reason else "in_progress",
            output=list(map(self._item, self.blocks)) if self.finish_reason else [],
            incomplete_details={"reason": "max_output_tokens"} if is_cut else None,
            usage=self._usage() if self.finish_reason else None,
            previous_response_id=self._body.previous_response_id,
            service_tier=self._body.served_tier,
            store=self._body.store,
            truncation=self._body.truncation,
            tools=[tool for tool in self._body.tools if not tool.is_hosted],
            tool_choice=self._body.tool_choice,
            parallel_tool_calls=self._body.parallel_tool_calls,
        )

    def ended(self) -> None:
        if self._memory:
            output = [msgspec.json.encode(self._item(block)) for block in self.blocks]
            self._memory.put(f"resp_{self._id}", [*self._history.encoded, *output])

    def started(self) -> Iterator[Json]:
        yield from self._announcement()
        yield self.ping()

    def opened(self, block: Block) -> Iterator[Json]:
        self._input = _CustomInput()
        item = self._item(block) | {"status": "in_progress"}
        parts = item.get("content", [])
        yield {
            "type": "response.output_item.added",
            "output_index": block.index,
            "item": item | ({"content": []} if parts else {}),
        }
        for part in parts:
            yield self._event("content_part.added", block, part=part)

    def extended(self, block: Block, text: str) -> Iterator[Json]:
        kind = self._kind(block)
        delta = self._input.push(text) if kind == "custom_tool_call" else text
        if delta and _KINDS[kind][1]:
            yield self._event(f"{_KINDS[kind][1]}.delta", block, delta=delta)

    def closed(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        if self._memory:  # The client may refer to the item even if it leaves before the response ends.
            self._memory.put(item["id"], [msgspec.json.encode(item)])
        _, name, key = _KINDS[item["type"]]
        if name:
            named = {"name": item["name"]} if block.name else {}
            yield self._event(f"{name}.done", block, **{key: item.get(key, block.text)}, **named)
        for part in item.get("content", ()):
            yield self._event("content_part.done", block, part=part)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def finished(self) -> Iterator[Json]:
        response = self.whole()
        yield {"type": f"response.{response.status}", "response": response}

    def failed(self, error: DraftmeshError) -> Json:
        detail = {"code": _ERROR_CODES.get(error.status, "server_error"), "message": str(error)}
        return {
            "type": "response.failed",
            "response": msgspec.structs.replace(self.whole(), status="failed", error=detail),
        }

    def ping(self) -> Json:
        return {"type": "response.in_progress", "response": self.whole()}

    def _kind(self, block: Block) -> str:
        if block.kind != "call":
            return "message" if block.kind == "text" else "reasoning"
        return self._origin(block).item_type

    def _origin(self, block: Block) -> Origin:
        """The model may call a function that it was not offered."""
        return self._origins.get(block.name) or Origin(None, block.name)

    def _item_id(self, block: Block) -> str:
        return f"{_KINDS[self._kind(block)][0]}_{self._id}{block.index}"

    def _item(self, block: Block) -> Json:
        kind, is_cut = self._kind(block), self.finish_reason == "length" and block is self.blocks[-1]
        item = {"type": kind, "id": self._item_id(block), "status": "incomplete" if is_cut else "completed"}
        if kind == "reasoning":
            return item | {"summary": [], "content": [{"type": "reasoning_text", "text": block.text}]}
        if kind == "message":
            return item | {
                "role": "assistant",
                "content": [{"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}],
            }
        if kind == "tool_search_call":
            return item | {"call_id": block.call_id, "execution": "client", "arguments": block.arguments}
        namespace, name, _ = self._origin(block)
        item |= {"call_id": block.call_id, "name": name} | ({"namespace": namespace} if namespace else {})
        return item | (
            {"input": _CustomInput().push(block.text)} if kind == "custom_tool_call" else {"arguments": block.text}
        )

    def _event(self, name: str, block: Block, /, **fields: object) -> Json:
        place: Json = {"type": f"response.{name}", "item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "call":
            place["content_index"] = 0
        return place | ({"logprobs": []} if name.startswith("output_text") else {}) | fields
