"""Getting a reply to its client, whole or as a stream, while its choices run side by side."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Sequence
from contextlib import suppress

from aiohttp import web

from draftmesh.services.gateway.answering.choice import Choice, Piece
from draftmesh.services.gateway.answering.replies import DONE, Reply, event
from draftmesh.shared.responses import json_response
from draftmesh.shared.tasks import repeating
from draftmesh.shared.traffic import ERROR_EVENT

_INLINE_LOGPROBS = 256  # More than a step yields, so only an echoed prompt is spelled out in a thread.
KEEP_ALIVE_S = 15.0
"""A stream is never silent for twice as long, so that a proxy does not cut one that is queued or prefilling."""
_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

Runs = Sequence[Coroutine[None, None, None]]


class Delivery(ABC):
    @abstractmethod
    async def respond(self, runs: Runs) -> web.StreamResponse:
        """Each run calls `admitted` once, and then `add` for every step of its choice."""

    @abstractmethod
    async def admitted(self) -> None: ...

    @abstractmethod
    async def add(self, choice: Choice, piece: Piece) -> None: ...


class Whole(Delivery):
    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._pieces: list[list[Piece]] = [[] for _ in reply.choices]

    async def respond(self, runs: Runs) -> web.StreamResponse:
        await _all_or_none(runs)
        joined = [
            Piece("".join(piece.text for piece in pieces), [entry for piece in pieces for entry in piece.scored])
            for pieces in self._pieces
        ]
        if any(piece.scored for piece in joined):  # Spelling out a batch of long prompts would stall every stream.
            return json_response(await asyncio.to_thread(self._reply.whole, joined))
        return json_response(self._reply.whole(joined))

    async def admitted(self) -> None:
        pass

    async def add(self, choice: Choice, piece: Piece) -> None:
        self._pieces[choice.index].append(piece)


class Stream(Delivery):
    """No header leaves until every choice is admitted, so a refusal of any of them keeps its status.

    An outside engine shows admission only with its first token, so the first keep-alive opens the stream regardless.
    """

    def __init__(self, reply: Reply, request: web.Request) -> None:
        self._reply = reply
        self._request = request
        self._response = web.StreamResponse(headers=_HEADERS)
        self._unadmitted = len(reply.choices)
        self._early: list[bytes] = []
        self._open = False
        self._silent = False

    async def respond(self, runs: Runs) -> web.StreamResponse:
        self._request[ERROR_EVENT] = lambda error: event(error.envelope()) + DONE
        async with repeating("keeping a stream alive", self._keep_alive, KEEP_ALIVE_S):
            await _all_or_none(runs)
        await self._response.write_eof(self._reply.ending())
        return self._response

    async def admitted(self) -> None:
        self._unadmitted -= 1
        if not self._unadmitted:
            await self._begin()

    async def _begin(self) -> None:
        await self._response.prepare(self._request)
        self._open = True
        early, self._early = self._early, []
        if early:
            await self._response.write(b"".join(early))

    async def _keep_alive(self) -> None:
        if self._silent:
            with suppress(ConnectionError):  # The handler is about to be cancelled.
                await self._begin()
                await self._response.write(b": keep-alive\n\n")
        self._silent = True

    async def add(self, choice: Choice, piece: Piece) -> None:
        # Clients time the first token by the first chunk.
        if piece.text or piece.scored or choice.steps == 1 or choice.finish_reason:
            if len(piece.scored) > _INLINE_LOGPROBS:
                chunk = await asyncio.to_thread(self._reply.chunk, choice, piece)
            else:
                chunk = self._reply.chunk(choice, piece)
            if self._open:
                self._silent = False
                await self._response.write(chunk)
            else:
                self._early.append(chunk)


async def _all_or_none(runs: Runs) -> None:
    """The first failure ends the other runs, and is raised."""
    if len(runs) == 1:
        return await runs[0]
    try:
        async with asyncio.TaskGroup() as group:
            for run in runs:
                group.create_task(run)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
