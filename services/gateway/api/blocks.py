"""What /v1/responses and /v1/messages share: an answer as blocks, which events open, extend and close."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Literal

from aiohttp import web

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.sse import EventStream, event
from draftmesh.services.gateway.api.state import generate, model_of
from draftmesh.services.gateway.generate import Result
from draftmesh.services.gateway.generation.events import Admitted, Finish, Output, Reasoning, ToolCallDelta
from draftmesh.services.gateway.generation.messages import Json, read_object
from draftmesh.services.gateway.generation.request import Generation
from draftmesh.shared.responses import json_response
from draftmesh.shared.traffic import ERROR_EVENT


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    name: str = ""
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Returns the block's text, or a call's arguments."""
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json:
        """Returns a call's decoded arguments. They are empty for a call that has only begun, or was cut short."""
        try:
            return read_object(self.text, "", "")
        except DraftmeshError:
            return {}


class BlockReply(ABC):
    """A subclass gives its dialect's events, each a JSON object with a `type`."""

    result: Result

    def __init__(self, request: web.Request) -> None:
        self.model = model_of(request).name
        self.blocks: list[Block] = []
        self.finish_reason: Finish | None = None
        self._request = request

    @abstractmethod
    def whole(self) -> object: ...
    @abstractmethod
    def started(self) -> Iterable[Json]: ...
    @abstractmethod
    def opened(self, block: Block) -> Iterable[Json]: ...
    @abstractmethod
    def extended(self, block: Block, text: str) -> Iterable[Json]: ...
    @abstractmethod
    def closed(self, block: Block) -> Iterable[Json]: ...
    @abstractmethod
    def finished(self) -> Iterable[Json]: ...
    @abstractmethod
    def failed(self, error: DraftmeshError) -> Json: ...
    @abstractmethod
    def ping(self) -> Json:
        """Returns the keep-alive event.

        A comment would not do, because the timers of these APIs' clients count only events.
        """

    def ended(self) -> None:  # noqa: B027 - a subclass need not override it
        """Called once the answer is whole, before the client learns that it is."""

    def encoded(self, events: Iterable[Json]) -> bytes:
        return b"".join(event(each, each["type"]) for each in events)

    async def send(self, generation: Generation, arrived_s: float, *, stream: bool) -> web.StreamResponse:
        self.result = await generate(self._request, generation, arrived_s)
        async with aclosing(self.result.events) as outputs:
            if stream:
                return await self._stream()
            async for output in outputs:
                if isinstance(output, Output):
                    list(self._add(output))
        return json_response(self.whole())

    async def _stream(self) -> web.StreamResponse:
        stream = EventStream(self._request)
        self._request[ERROR_EVENT] = lambda error: self.encoded([self.failed(error)])
        await stream.send(self.encoded(self.started()))
        async with stream.kept_alive(lambda: self.encoded([self.ping()])):
            async for output in self.result.events:
                if isinstance(output, Admitted):
                    await stream.open()
                elif data := self.encoded(self._add(output)):
                    await stream.send(data)
        await stream.response.write_eof(self.encoded(self.finished()))
        return stream.response

    def _add(self, output: Output) -> Iterator[Json]:
        for part in output.parts:
            if isinstance(part, ToolCallDelta):
                block, text = Block("call", len(self.blocks), part.name, part.id), part.arguments
            else:
                block, text = Block("reasoning" if isinstance(part, Reasoning) else "text", len(self.blocks)), part.text
            if block.call_id or not self.blocks or self.blocks[-1].kind != block.kind:
                yield from self._close_last()
                self.blocks.append(block)
                yield from self.opened(block)
            if text:
                self.blocks[-1].pieces.append(text)
                yield from self.extended(self.blocks[-1], text)
        if output.finish_reason:
            self.finish_reason = output.finish_reason
            yield from self._close_last()
            self.ended()

    def _close_last(self) -> Iterable[Json]:
        return self.closed(self.blocks[-1]) if self.blocks else ()
