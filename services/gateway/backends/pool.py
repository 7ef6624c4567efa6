"""The backends that serve the model: finding them, probing them, and sending each request to one."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial

from aiohttp import ClientSession, TCPConnector

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.backends.base import UNPROBED, UNREACHED, Backend, BackendLostError, Steps
from draftmesh.services.gateway.backends.index import IndexClient
from draftmesh.services.gateway.backends.router import Reason, Router
from draftmesh.services.gateway.backends.sglang import Sglang
from draftmesh.services.gateway.backends.vllm import Vllm
from draftmesh.services.gateway.backends.vocabulary import Vocabulary
from draftmesh.services.gateway.backends.worker import Worker
from draftmesh.services.gateway.settings import GatewaySettings
from draftmesh.shared.external_backends import parse_backends
from draftmesh.shared.secret import MeshSecret
from draftmesh.shared.store.base import Store
from draftmesh.shared.tasks import repeating
from draftmesh.shared.wire import GenerateRequest, WorkerInfo

_EXTERNAL_KINDS: dict[str, type[Sglang | Vllm]] = {"sglang": Sglang, "vllm": Vllm}
_BUSY = (429, 503)
_POLL_S, _UNREADY_POLL_S, _IDLE_POLL_S = 0.5, 0.1, 2.0


@dataclass
class Placement:
    """Requests with the same placement go to one backend while it takes them, and so share their prompt's KV."""

    defaulted: frozenset[str] = frozenset({"seed"})
    """Fields whose value is not the client's but a default, which an external backend may apply in its own way."""
    backend: Backend | None = None
    weights_id: str | None = None
    predicted_tokens: int | None = None
    """The prompt tokens that kv-index said the backend holds; None if it was not asked."""


class Pool:
    """Has backends only while `probing` runs. `is_supervised` says that a launcher reports its workers' ends."""

    def __init__(self, settings: GatewaySettings, secret: MeshSecret, *, is_supervised: bool = False) -> None:
        name = settings.model_name
        self.preemptions = 0
        self.decisions: Counter[Reason] = Counter()
        self._model_name = name
        self._tokenizer_fingerprint = ""
        self._round_robin = settings.routing == "round-robin"
        self._router = Router()
        self._index = IndexClient(settings.kv_index_url, name) if settings.kv_index_url else None
        self._engines = parse_backends(settings.engine)
        self._externals: list[Sglang | Vllm] = []
        self._workers: dict[str, Worker] = {}
        self._named_urls = {url.rstrip("/") for url in settings.worker_url}
        self._listed_urls = self._named_urls
        self._is_supervised = is_supervised
        self._probe_client: ClientSession | None = None
        self._secret = secret
        self._weights_id, self._weights_are_given = settings.weights_id, settings.weights_id is not None
        self._has_had_workers = False
        self._probes: dict[Worker, asyncio.Task[None]] = {}

    def ready(self) -> list[Backend]:
        return [*self._ready_workers(), *(pod for pod in self._externals if not pod.problem)]

    def poll_interval_s(self) -> float:
        """The interval is short while no backend is ready, so that a worker is used as soon as it has loaded.

        It is long for supervised workers that are idle, whose probes would take time from the models that are busy.
        """
        if self._is_supervised and not self._externals and not any(each.in_flight for each in self._workers.values()):
            return _IDLE_POLL_S
        return _POLL_S if self.ready() else _UNREADY_POLL_S

    def worker_infos(self) -> list[WorkerInfo]:
        return [worker.info for worker in self._ready_workers() if worker.info]

    def unready_reason(self) -> str | None:
        if self.ready():
            return None
        causes = (
            f"the one at {b.url} {b.problem or 'has other weights'}"
            for b in (*self._workers.values(), *self._externals)
        )
        cause = next(causes, "none is running" if self._is_supervised else "none is in the store")
        return f"No worker is ready for {self._model_name!r}: {cause}."

    def require_ready(self) -> list[Backend]:
        if reason := self.unready_reason():
            raise DraftmeshError(reason, status=503)
        return self.ready()

    def max_model_len(self) -> int:
        """The context that every ready backend can hold."""
        return min(backend.max_model_len for backend in self.require_ready())

    def vocab_size(self) -> int:
        return min(backend.vocab_size for backend in self.require_ready())

    def max_choices(self) -> float:
        """The number of choices that the ready backends could hold at once, if they were idle."""
        return sum(backend.max_requests for backend in self.require_ready())

    async def discover(self, store: Store) -> None:
        urls = [info.url for info in await store.workers(self._model_name)]
        self.list_workers(urls or await store.last_worker_urls(self._model_name))

    def set_workers(self, urls: Iterable[str]) -> None:
        """Drops all other workers at once."""
        self.list_workers(urls)
        for worker in [worker for worker in self._workers.values() if not worker.listed]:
            del self._workers[worker.url]
            if probe := self._probes.get(worker):
                probe.cancel()

    def has_unprobed_workers(self) -> bool:
        return not self._ready_workers() and any(each.problem == UNPROBED for each in self._workers.values())

    async def probe_now(self) -> None:
        """Returns as soon as a worker is ready, or when all have been probed."""
        assert self._probe_client
        await self._probe_workers(self._probe_client)
        pending = set(self._probes.values())
        while pending and not self._ready_workers():
            _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)

    def list_workers(self, listed: Iterable[str]) -> None:
        """A worker that is no longer listed stays for as long as it passes probes or has requests."""
        urls = self._listed_urls = self._named_urls.union(listed)
        if not self._probe_client:
            return
        for url in sorted(urls - self._workers.keys()):
            self._workers[url] = Worker(url, self._model_name, self._tokenizer_fingerprint, self._secret)
        for url, worker in self._workers.items():
            worker.listed = url in urls

    def _ready_workers(self) -> list[Worker]:
        """Returns the healthy workers that have the pinned weights.

        Without --weights-id, when no worker has the pinned weights any more, those of a healthy one are pinned.
        """
        healthy = [worker for worker in self._workers.values() if not worker.problem]
        known = {
            worker.weights_id
            for worker in self._workers.values()
            if worker.info and (worker.listed or not worker.problem)
        }
        if healthy and not self._weights_are_given and self._weights_id not in known:
            self._weights_id = healthy[0].weights_id
        return [worker for worker in healthy if worker.weights_id == self._weights_id]

    @asynccontextmanager
    async def probing(self, tokenizer_fingerprint: str, vocabulary: Vocabulary) -> AsyncIterator[None]:
        """Probes workers, external backends and kv-index in separate loops, so that a slow one delays no other."""
        self._tokenizer_fingerprint = tokenizer_fingerprint
        self._externals = [_EXTERNAL_KINDS[at.kind](at.url, self._model_name, vocabulary) for at in self._engines]
        probes = {"workers": self._probe_workers} | {str(pod): pod.probe for pod in self._externals}
        if self._index:
            probes["kv-index"] = self._index.probe
        async with AsyncExitStack() as loops:
            # Probes have their own connections. A burst of requests would take shared ones, and delay new ones.
            client = await loops.enter_async_context(ClientSession(connector=TCPConnector(limit=0)))
            loops.push_async_callback(self._end_probes)
            self._probe_client = client
            self.list_workers(self._listed_urls)
            for name, probe in probes.items():
                await loops.enter_async_context(
                    repeating(f"probing {name}", partial(probe, client), self.poll_interval_s)
                )
            yield

    async def flush_caches(self, client: ClientSession) -> None:
        await asyncio.gather(*(backend.flush_cache(client) for backend in self.require_ready()))

    async def call(self, client: ClientSession, path: str, body: bytes, priority: int = 0) -> bytes:
        """Posts msgpack to the least loaded worker, and returns its answer. The call must be safe to repeat."""
        self.require_ready()
        untried, losses = self._ready_workers(), 0
        refusal = DraftmeshError(f"No worker for {self._model_name!r} answers.", status=503)
        # A call that loses a second worker may be what kills them.
        while untried and losses < 2:
            worker = min(untried, key=lambda each: (each.is_slow, each.load_for(priority)))
            untried.remove(worker)
            try:
                with worker.counting(priority):
                    return await worker.call(client, path, body)
            except UNREACHED:
                worker.set_problem("does not answer")
            except BackendLostError as loss:
                refusal, losses = loss.final("no other could take over", status=503), losses + 1
            except DraftmeshError as error:
                if error.status not in _BUSY:
                    raise
                refusal = error
        raise refusal

    @asynccontextmanager
    async def generate(
        self, client: ClientSession, request: GenerateRequest, placement: Placement, lost: Backend | None = None
    ) -> AsyncIterator[Steps]:
        """Yields the steps of one choice once a backend has admitted the request. Leaving early ends the work.

        `lost` is the backend that had the request before.
        """
        untried = self._capable(request, placement)
        if request.output_ids and not (
            untried := [each for each in untried if each.weights_id == placement.weights_id]
        ):
            raise DraftmeshError("No worker with the same weights can go on with the answer.", status=503)
        asks = len(untried) > 1 and placement.backend not in untried and not self._round_robin
        cached, index_down = await self._look_up(client, request) if asks else (None, False)
        refusal = DraftmeshError(f"No worker for {self._model_name!r} answers.", status=503)
        for attempt in range(len(untried)):
            backend, reason = self._choose(
                _failover_candidates(untried, lost) if lost else untried, request, placement, cached or {}
            )
            self.decisions["retry" if attempt or lost else "index_down" if index_down else reason] += 1
            untried.remove(backend)
            placement.backend, placement.weights_id = backend, backend.weights_id
            placement.predicted_tokens = None if cached is None else cached.get(backend.pod, 0)
            with backend.counting(request.priority):
                async with AsyncExitStack() as stack:
                    try:
                        steps = await stack.enter_async_context(backend.generate(client, request))
                    except UNREACHED:
                        backend.set_problem("does not answer")
                        continue
                    except DraftmeshError as error:
                        if error.status not in _BUSY:
                            raise
                        refusal = error
                        continue
                    yield steps
                    return
        raise refusal

    def _capable(self, request: GenerateRequest, placement: Placement) -> list[Backend]:
        """Returns the ready backends that would honour every field of the request."""
        unsupported = {
            backend: backend.unsupported_field(request, placement.defaulted) for backend in self.require_ready()
        }
        if able := [backend for backend, field in unsupported.items() if not field]:
            return able
        backend, field = next(iter(unsupported.items()))
        problem = f"The {backend.noun} cannot honour `{field}` as this request has it"
        if (
            self._has_had_workers
            or self._named_urls
            or not all(e.unsupported_field(request, placement.defaulted) for e in self._externals)
        ):
            raise DraftmeshError(f"{problem}, and no backend that can is ready.", status=503, param=field)
        raise DraftmeshError(f"{problem}, and there is no draftmesh worker to take it.", param=field)

    async def _look_up(self, client: ClientSession, request: GenerateRequest) -> tuple[dict[str, int] | None, bool]:
        """Returns each pod's cached tokens, or None if they are unknown, and whether kv-index was asked and failed."""
        if not self._index or request.prompt_logprobs or not self._index.could_hold(request.prompt_ids):
            return None, False
        cached = await self._index.cached_tokens(client, request.prompt_ids, request.scope)
        return cached, cached is None

    def _choose(
        self, backends: list[Backend], request: GenerateRequest, placement: Placement, cached: dict[str, int]
    ) -> tuple[Backend, Reason]:
        if placement.backend and placement.backend in backends:
            return placement.backend, "sibling"
        backends = [backend for backend in backends if not backend.is_slow] or backends
        if len(backends) == 1:
            return backends[0], "only"
        if self._round_robin:
            return self._router.in_turn(backends), "round_robin"
        return self._router.cheapest(backends, len(request.prompt_ids), cached, request.priority)

    async def _probe_workers(self, client: ClientSession) -> None:
        """Probes each worker in its own task, so that a frozen one does not delay the others' health checks."""

        async def probe(worker: Worker) -> None:
            before = worker.info
            await worker.probe(client)
            self._has_had_workers |= worker.info is not None
            if before and worker.info:
                self.preemptions += max(0, worker.info.preemptions - before.preemptions)

        for worker in [worker for worker, task in self._probes.items() if task.done()]:
            task = self._probes.pop(worker)
            if self._workers.get(worker.url) is not worker:  # `set_workers` has dropped it.
                continue
            task.result()
            if worker.problem and not worker.listed and not worker.in_flight:
                del self._workers[worker.url]
        for worker in self._workers.values():
            if worker not in self._probes:
                self._probes[worker] = asyncio.create_task(probe(worker))

    async def _end_probes(self) -> None:
        tasks = self._probes.values()
        self._probe_client, self._probes, self._workers, self._externals = None, {}, {}, []
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _failover_candidates(backends: list[Backend], lost: Backend) -> list[Backend]:
    """Prefer backends with the same fingerprint, then any other, then `lost`, whose connection may have failed."""
    others = [backend for backend in backends if backend is not lost]
    return [backend for backend in others if backend.fingerprint == lost.fingerprint] or others or backends
