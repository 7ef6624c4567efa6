"""The workers that serve the model: finding them, probing them, and sending each request to one."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import msgspec
import structlog
from aiohttp import ClientError, ClientResponse, ClientSession, ClientTimeout

from draftmesh.shared.errors import DraftmeshError, error_from_response
from draftmesh.shared.wire import MSGPACK, Failure, GenerateRequest, Step, WorkerInfo, read_frames

_PROBE_TIMEOUT = ClientTimeout(total=5)
_FLUSH_TIMEOUT = ClientTimeout(total=60)

log = structlog.get_logger()


@dataclass
class Worker:
    url: str
    info: WorkerInfo
    problem: str | None = "has not been probed yet"
    listed: bool = True
    """Whether the store held its heartbeat when last asked."""
    in_flight: int = 0
    """Requests of this gateway."""
    others: int = 0
    """Requests of other gateways, at the last probe."""

    @property
    def load(self) -> int:
        return self.in_flight + self.others


@dataclass
class Affinity:
    """Requests that share one go to the same worker while it answers, and so share their prompt's KV."""

    url: str | None = None


class WorkerPool:
    def __init__(self, model_name: str, tokenizer_fingerprint: str) -> None:
        self.preemptions = 0
        self._model_name = model_name
        self._tokenizer_fingerprint = tokenizer_fingerprint
        self._workers: dict[str, Worker] = {}

    def ready(self) -> list[Worker]:
        return [worker for worker in self._workers.values() if not worker.problem]

    def unready_reason(self) -> str | None:
        if self.ready():
            return None
        cause = next((f"the one at {w.url} {w.problem}" for w in self._workers.values()), "none is in the store")
        return f"No worker is ready for {self._model_name!r}: {cause}."

    def require_ready(self) -> list[Worker]:
        if reason := self.unready_reason():
            raise DraftmeshError(reason, status=503)
        return self.ready()

    def max_model_len(self) -> int:
        """The context that every ready worker can hold."""
        return min(worker.info.max_model_len for worker in self.require_ready())

    def vocab_size(self) -> int:
        return min(worker.info.vocab_size for worker in self.require_ready())

    def discover(self, heartbeats: Iterable[WorkerInfo]) -> None:
        """A worker that the store no longer lists stays for as long as it answers probes."""
        listed = {info.url: info for info in heartbeats}
        for url, info in listed.items():
            self._workers.setdefault(url, Worker(url, info))
        for url, worker in self._workers.items():
            worker.listed = url in listed

    async def probe(self, client: ClientSession) -> None:
        await asyncio.gather(*(self._probe(client, worker) for worker in self._workers.values()))
        self._workers = {url: worker for url, worker in self._workers.items() if worker.listed or not worker.problem}

    async def flush_caches(self, client: ClientSession) -> None:
        async def flush(worker: Worker) -> None:
            try:
                async with client.post(f"{worker.url}/flush_cache", timeout=_FLUSH_TIMEOUT) as response:
                    await _raise_refusal(response)
            except (ClientError, TimeoutError):
                raise DraftmeshError(f"The worker at {worker.url} did not flush its cache.", status=503) from None

        await asyncio.gather(*map(flush, self.require_ready()))

    @asynccontextmanager
    async def generate(
        self, client: ClientSession, request: GenerateRequest, affinity: Affinity
    ) -> AsyncIterator[AsyncIterator[Step]]:
        """The steps of one choice. Enters once a worker has admitted the request; leaving early ends the work."""
        body = msgspec.msgpack.encode(request)
        untried = self.require_ready()
        while untried:
            worker = min(untried, key=lambda worker: (worker.url != affinity.url, worker.load))
            affinity.url = worker.url
            untried.remove(worker)
            worker.in_flight += 1
            try:
                try:
                    response = await client.post(f"{worker.url}/generate", data=body, headers={"Content-Type": MSGPACK})
                except ClientError:
                    _set_problem(worker, "does not answer")
                    continue
                async with response:  # This closes a connection whose body is unread, which the worker notices.
                    await _raise_refusal(response)
                    yield _steps(response)
                return
            finally:
                worker.in_flight -= 1
        raise DraftmeshError(f"No worker for {self._model_name!r} answers.", status=503)

    async def _probe(self, client: ClientSession, worker: Worker) -> None:
        try:
            async with client.get(f"{worker.url}/info", timeout=_PROBE_TIMEOUT, raise_for_status=True) as response:
                info = msgspec.msgpack.decode(await response.read(), type=WorkerInfo)
            async with client.get(f"{worker.url}/health", timeout=_PROBE_TIMEOUT) as health:
                await health.read()  # Or the connection could not be reused.
        except (ClientError, TimeoutError, msgspec.DecodeError):
            _set_problem(worker, "does not answer")
            return
        self.preemptions += max(0, info.preemptions - worker.info.preemptions)
        worker.info = info
        worker.others = max(0, info.running + info.waiting - worker.in_flight)
        if info.model_name != self._model_name:
            _set_problem(worker, f"serves {info.model_name!r}")
        elif info.tokenizer_fingerprint != self._tokenizer_fingerprint:
            _set_problem(worker, "has another tokenizer; give it and the gateway the same --model")
        else:
            _set_problem(worker, None if health.ok else "fails its health check")


def _set_problem(worker: Worker, problem: str | None) -> None:
    if problem != worker.problem:
        (log.warning if problem else log.info)(f"worker {problem or 'is ready'}", url=worker.url)
    worker.problem = problem


async def _raise_refusal(response: ClientResponse) -> None:
    if not response.ok:
        raise error_from_response(response.status, await response.read())


async def _steps(response: ClientResponse) -> AsyncIterator[Step]:
    try:
        async for frame in read_frames(response.content):
            if isinstance(frame, Failure):
                raise DraftmeshError(frame.message, status=frame.status)
            yield frame
    except (ClientError, asyncio.IncompleteReadError):
        raise DraftmeshError("The worker stopped before the answer was complete.", status=500) from None
