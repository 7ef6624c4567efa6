"""What the pool needs of a backend."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress

import msgspec
import structlog
from aiohttp import (
    ClientConnectorError,
    ClientError,
    ClientResponse,
    ClientSession,
    ClientTimeout,
    ConnectionTimeoutError,
)

from draftmesh.errors import DraftmeshError
from draftmesh.shared.external_backends import pod_of
from draftmesh.shared.priority import is_background
from draftmesh.shared.traffic import request_id_header
from draftmesh.shared.wire import GenerateRequest, Step

Steps = AsyncIterator[Step]

UNREACHED = (ClientConnectorError, ConnectionTimeoutError)
"""Failures before a backend has seen anything of a request."""
UNPROBED = "has not been probed yet"
_FLUSH_TIMEOUT = ClientTimeout(total=60)

log = structlog.get_logger()


class BackendLostError(Exception):
    """A backend died or fell silent while it had a request."""

    def __init__(self, backend: "Backend") -> None:
        super().__init__(str(backend))
        self.backend = backend

    def final(self, cause: str, *, status: int, code: str | None = None) -> DraftmeshError:
        message = f"The {self.backend.noun} stopped before the answer was complete, and {cause}."
        return DraftmeshError(message, status=status, code=code)


class _Flushed(msgspec.Struct):
    success: bool = True


class Backend(ABC):
    noun: str
    """The kind of backend, as error messages name it."""
    flush_path = "/flush_cache"

    def __init__(self, url: str) -> None:
        self.url = url
        self.pod = pod_of(url)
        self.problem: str | None = UNPROBED
        self.is_slow = False
        """Whether it is alive but missed its last probe. It then gets only requests that no other can take."""
        self.fingerprint: str | None = None
        """Workers on the fast path that announce the same fingerprint compute the same bits."""
        self.weights_id: str | None = None
        self.max_model_len = 0
        self.vocab_size = 0
        self.max_requests: float = math.inf
        self.in_flight = 0
        """The number of this gateway's requests that the backend has."""
        self.others = 0
        """The number of other gateways' requests at the last probe, if the backend reports them."""
        self.background_in_flight = self.background_others = 0
        """How many of `in_flight` and of `others` are background work."""
        self.turn = 0
        """The router's counter when this backend last won a tie, for round-robin."""
        self._hang_ups: set[Callable[[], None]] = set()

    def __str__(self) -> str:
        return f"{self.noun} at {self.url}"

    @property
    def load(self) -> int:
        return self.in_flight + self.others

    def load_for(self, priority: int) -> int:
        """Returns the load that a request of this priority would meet."""
        return self.load

    @contextmanager
    def counting(self, priority: int) -> Iterator[None]:
        """Counts a request as in flight during the block."""
        self.in_flight += 1
        self.background_in_flight += is_background(priority)
        try:
            yield
        finally:
            self.in_flight -= 1
            self.background_in_flight -= is_background(priority)

    def set_problem(self, problem: str | None) -> None:
        if problem != self.problem:
            (log.warning if problem else log.info)(f"{self.noun} {problem or 'is ready'}", url=self.url)
        self.problem = problem

    def give_up(self, problem: str) -> None:
        """Marks the backend as lost, and aborts its requests.

        Only a failed health check leads here. A silent stream does not, since a long prefill sends nothing either.
        """
        self.set_problem(problem)
        while self._hang_ups:
            self._hang_ups.pop()()

    @property
    def headers(self) -> dict[str, str]:
        """The headers of every call to the backend, except a probe of its health."""
        return {}

    def unsupported_field(self, request: GenerateRequest, defaulted: Collection[str] = ()) -> str | None:
        """Returns a field that the backend cannot honour, if any. The client did not set those in `defaulted`."""
        return None

    @abstractmethod
    async def probe(self, client: ClientSession) -> None:
        """Checks the backend's health, and refreshes its limits and load."""

    @abstractmethod
    def generate(self, client: ClientSession, request: GenerateRequest) -> AbstractAsyncContextManager[Steps]:
        """Enters once the request is admitted; leaving early ends the work.

        Entering raises a refusal as `DraftmeshError`, and a failure to reach it as one of `UNREACHED`.
        Entering and the steps may raise `BackendLostError`.
        """

    async def flush_cache(self, client: ClientSession) -> None:
        try:
            async with client.post(
                self.url + self.flush_path, headers=self.headers, timeout=_FLUSH_TIMEOUT
            ) as response:
                flushed = response.ok
                with suppress(msgspec.DecodeError):  # vLLM refuses with a 200 while requests hold pages.
                    flushed &= msgspec.json.decode(await response.read(), type=_Flushed).success
        except (ClientError, TimeoutError):
            flushed = False
        if not flushed:
            raise DraftmeshError(f"The {self} did not flush its cache.", status=503)

    @asynccontextmanager
    async def _post(
        self, client: ClientSession, path: str, body: bytes, content_type: str, buffer_bytes: int | None = None
    ) -> AsyncIterator[ClientResponse]:
        """Makes a call that `give_up` can end.

        Leaving closes a connection whose body is unread, which tells the backend to stop the work.
        """
        response: ClientResponse | None = None

        def hang_up() -> None:
            if response is None:
                waiting.reschedule(0)
            elif not response.content.is_eof():  # A complete response stays readable.
                response.close()

        headers = {"Content-Type": content_type} | self.headers | request_id_header()
        try:
            try:
                async with asyncio.timeout(None) as waiting:
                    self._hang_ups.add(hang_up)
                    response = await client.post(self.url + path, data=body, headers=headers, read_bufsize=buffer_bytes)
                if not response.ok:
                    await response.read()
            except UNREACHED:
                raise
            except (ClientError, TimeoutError):
                raise BackendLostError(self) from None
            if waiting.when() is not None:  # `give_up` was called just as the headers arrived.
                hang_up()
            yield response
        finally:
            self._hang_ups.discard(hang_up)
            if response is not None:
                response.release()
