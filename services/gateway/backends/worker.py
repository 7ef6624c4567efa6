"""One of our own workers. `shared.wire` has the protocol."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from urllib.parse import urlsplit

import msgspec
import structlog
from aiohttp import ClientError, ClientResponse, ClientSession

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.backends.base import Backend, BackendLostError, Steps
from draftmesh.shared.error_body import error_from_response
from draftmesh.shared.priority import is_background
from draftmesh.shared.secret import MeshSecret
from draftmesh.shared.traffic import DRAINING
from draftmesh.shared.wire import MSGPACK, Failure, GenerateRequest, WorkerInfo, read_frames

_PROBE_TIMEOUTS_S = (4.0, 2.0)
"""A probe has two tries, so that a pause of the gateway's own is not held against a worker."""
_PULSE_AFTER_S = 1.0
"""How long a probe waits before it checks the KV events' port too.

Most are answered by then, and need no second connection.
"""
_MAX_SILENT_PROBES = 50
"""This makes five minutes.

An interpreter that is held for so long hangs, and the worker's own watchdog cannot run either.
"""
_ZMTP_GREETING_START = b"\xff"

log = structlog.get_logger()


class Worker(Backend):
    noun = "worker"

    def __init__(self, url: str, model_name: str, tokenizer_fingerprint: str, secret: MeshSecret) -> None:
        super().__init__(url)
        self.info: WorkerInfo | None = None
        self.listed = True
        """Whether the store held the worker's heartbeat when it was last asked."""
        self._secret = secret
        self._frames = 0
        self._silent_probes = 0
        """The number of probes in a row during which the worker sent neither an answer nor a frame."""
        self._model_name = model_name
        self._tokenizer_fingerprint = tokenizer_fingerprint

    @property
    def headers(self) -> dict[str, str]:
        return self._secret.header

    def load_for(self, priority: int) -> int:
        """Background work yields, so any amount of it counts as one request for the others."""
        background = 0 if is_background(priority) else self.background_in_flight + self.background_others
        return self.load - max(0, background - 1)

    async def probe(self, client: ClientSession) -> None:
        """A worker whose interpreter is held or starved cannot answer, so other signs of life count too."""
        frames = self._frames
        pulse = asyncio.create_task(self._take_pulse())
        try:
            for timeout_s in _PROBE_TIMEOUTS_S:
                frames_before_try = self._frames
                try:
                    async with asyncio.timeout(timeout_s):
                        await self._probe(client)
                except (ClientError, TimeoutError, msgspec.DecodeError) as error:
                    timed_out = isinstance(error, TimeoutError)
                else:
                    self._silent_probes, self.is_slow = 0, False
                    return
            has_pulse = pulse.done() and pulse.result()
        finally:
            pulse.cancel()
            await asyncio.gather(pulse, return_exceptions=True)
        self._silent_probes = self._silent_probes + 1 if frames == self._frames else 0
        is_streaming = frames_before_try != self._frames
        if timed_out and (is_streaming or has_pulse) and self._silent_probes < _MAX_SILENT_PROBES:
            if not self.is_slow:
                log.warning("worker is alive, but slow to answer", url=self.url)
            self.is_slow = True
        elif is_streaming:
            self.set_problem("fails its probes")
        else:
            self.give_up("does not answer" if self.info else "has not answered yet, and may still be loading the model")

    async def _take_pulse(self) -> bool:
        """Whether the worker's process is running and can be reached, whatever its interpreter is doing.

        ZeroMQ greets each connection to the KV events' port from a native thread, which needs no GIL. A connection
        alone would prove nothing, since the kernel also accepts those of a frozen process.
        """
        await asyncio.sleep(_PULSE_AFTER_S)
        if not self.info or not self.info.kv_events:
            return False
        endpoint = urlsplit(self.info.kv_events)
        try:
            reader, writer = await asyncio.open_connection(endpoint.hostname, endpoint.port)
            with closing(writer):
                return await reader.read(1) == _ZMTP_GREETING_START
        except OSError:
            return False

    async def _probe(self, client: ClientSession) -> None:
        async with client.get(f"{self.url}/health", headers=self._secret.challenge()) as health:
            verdict = await health.read()
        if not self._secret.is_proved(health, self.url):
            self.set_problem("does not have the mesh's secret; give it the same store and release as the gateway")
            return
        # A request that ends during the call is still in the worker's count, and must not be taken for another
        # gateway's.
        own, own_background = self.in_flight, self.background_in_flight
        async with client.get(f"{self.url}/info", headers=self.headers, raise_for_status=True) as response:
            info = msgspec.msgpack.decode(await response.read(), type=WorkerInfo)
            others = max(0, info.running + info.waiting - max(own, self.in_flight))
        self.info, self.others, self.fingerprint, self.weights_id = info, others, info.fingerprint, info.weights_id
        self.background_others = max(0, min(others, info.background - max(own_background, self.background_in_flight)))
        self.max_model_len, self.vocab_size = info.max_model_len, info.vocab_size
        self.max_requests = info.max_requests or math.inf
        if info.model_name != self._model_name:
            self.set_problem(f"serves {info.model_name!r}")
        elif info.tokenizer_fingerprint != self._tokenizer_fingerprint:
            self.set_problem("has another tokenizer; give it and the gateway the same --model")
        elif health.ok:
            self.set_problem(None)
        elif error_from_response(health.status, verdict).code == DRAINING:
            self.set_problem("is shutting down")
        else:
            self.give_up("fails its health check")

    async def call(self, client: ClientSession, path: str, body: bytes) -> bytes:
        async with self._post(client, path, body, MSGPACK) as response:
            try:
                answer = await response.read()
            except ClientError:
                raise BackendLostError(self) from None
        if not response.ok:
            raise error_from_response(response.status, answer)
        return answer

    @asynccontextmanager
    async def generate(self, client: ClientSession, request: GenerateRequest) -> AsyncIterator[Steps]:
        async with self._post(client, "/generate", msgspec.msgpack.encode(request), MSGPACK) as response:
            if not response.ok:
                raise error_from_response(response.status, await response.read())
            yield self._steps(response)

    async def _steps(self, response: ClientResponse) -> Steps:
        try:
            async for frame in read_frames(response.content):
                if isinstance(frame, Failure):
                    raise DraftmeshError(frame.message, status=frame.status, param=frame.param)
                self._frames += 1
                yield frame
        except (ClientError, asyncio.IncompleteReadError):
            raise BackendLostError(self) from None
