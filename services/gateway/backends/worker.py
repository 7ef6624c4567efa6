"""One of our own workers. `shared.wire` has the protocol."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec
from aiohttp import ClientError, ClientResponse, ClientSession, ClientTimeout

from draftmesh.services.gateway.backends.base import Backend, Steps
from draftmesh.shared.errors import DraftmeshError, error_from_response
from draftmesh.shared.wire import MSGPACK, Failure, GenerateRequest, WorkerInfo, read_frames

_PROBE_TIMEOUT = ClientTimeout(total=5)


class Worker(Backend):
    noun = "worker"

    def __init__(self, info: WorkerInfo, model_name: str, tokenizer_fingerprint: str) -> None:
        super().__init__(info.url)
        self.info = info
        self.listed = True
        """Whether the store held its heartbeat when last asked."""
        self._model_name = model_name
        self._tokenizer_fingerprint = tokenizer_fingerprint

    async def probe(self, client: ClientSession) -> None:
        try:
            async with client.get(f"{self.url}/info", timeout=_PROBE_TIMEOUT, raise_for_status=True) as response:
                info = msgspec.msgpack.decode(await response.read(), type=WorkerInfo)
                others = max(0, info.running + info.waiting - self.in_flight)
            async with client.get(f"{self.url}/health", timeout=_PROBE_TIMEOUT) as health:
                await health.read()  # Or the connection could not be reused.
        except (ClientError, TimeoutError, msgspec.DecodeError):
            self.set_problem("does not answer")
            return
        self.info, self.others = info, others
        self.max_model_len, self.vocab_size = info.max_model_len, info.vocab_size
        if info.model_name != self._model_name:
            self.set_problem(f"serves {info.model_name!r}")
        elif info.tokenizer_fingerprint != self._tokenizer_fingerprint:
            self.set_problem("has another tokenizer; give it and the gateway the same --model")
        else:
            self.set_problem(None if health.ok else "fails its health check")

    @asynccontextmanager
    async def generate(self, client: ClientSession, request: GenerateRequest) -> AsyncIterator[Steps]:
        body = msgspec.msgpack.encode(request)
        # Leaving closes a connection whose body is unread, which the worker notices.
        async with client.post(f"{self.url}/generate", data=body, headers={"Content-Type": MSGPACK}) as response:
            if not response.ok:
                raise error_from_response(response.status, await response.read())
            yield self._steps(response)

    async def _steps(self, response: ClientResponse) -> Steps:
        try:
            async for frame in read_frames(response.content):
                if isinstance(frame, Failure):
                    raise DraftmeshError(frame.message, status=frame.status)
                yield frame
        except (ClientError, asyncio.IncompleteReadError):
            raise self.broken_stream() from None
