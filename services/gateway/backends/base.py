"""What the pool needs of a back end."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager

import structlog
from aiohttp import ClientError, ClientSession, ClientTimeout

from draftmesh.shared.engines import pod_of
from draftmesh.shared.errors import DraftmeshError
from draftmesh.shared.wire import GenerateRequest, Step

Steps = AsyncIterator[Step]

_FLUSH_TIMEOUT = ClientTimeout(total=60)

log = structlog.get_logger()


class Backend(ABC):
    noun: str
    """What messages call it."""
    flush_path = "/flush_cache"

    def __init__(self, url: str) -> None:
        self.url = url
        self.pod = pod_of(url)
        self.problem: str | None = "has not been probed yet"
        self.max_model_len = 0
        self.vocab_size = 0
        self.in_flight = 0
        """Requests of this gateway."""
        self.others = 0
        """Requests of other gateways at the last probe, if it tells."""
        self.turn = 0
        """When it last won a tie, on the router's count."""

    def __str__(self) -> str:
        return f"{self.noun} at {self.url}"

    @property
    def load(self) -> int:
        return self.in_flight + self.others

    def set_problem(self, problem: str | None) -> None:
        if problem != self.problem:
            (log.warning if problem else log.info)(f"{self.noun} {problem or 'is ready'}", url=self.url)
        self.problem = problem

    def lacks(self, request: GenerateRequest, *, seeded: bool) -> str | None:
        """A field of the API that it would not treat as the API says. `seeded`: the client chose the seed."""
        return None

    @abstractmethod
    async def probe(self, client: ClientSession) -> None:
        """Brings its attributes up to date."""

    @abstractmethod
    def generate(self, client: ClientSession, request: GenerateRequest) -> AbstractAsyncContextManager[Steps]:
        """Enters once the request is admitted; leaving early ends the work.

        Entering raises a refusal as `DraftmeshError`, and a failure to reach it as `ClientError`.
        """

    async def flush_cache(self, client: ClientSession) -> None:
        try:
            async with client.post(self.url + self.flush_path, timeout=_FLUSH_TIMEOUT, raise_for_status=True):
                pass
        except (ClientError, TimeoutError):
            raise DraftmeshError(f"The {self} did not flush its cache.", status=503) from None

    def broken_stream(self) -> DraftmeshError:
        return DraftmeshError(f"The {self.noun} stopped before the answer was complete.", status=500)
