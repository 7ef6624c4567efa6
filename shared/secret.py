"""The secret by which the services of one mesh know each other.

A caller sends it as a bearer token, but only after the service has proved, on `/health`, that it has the secret too.
So a stranger that takes over a service's port gets neither prompts nor the secret.
"""

import hmac
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from aiohttp import ClientResponse, web
from aiohttp.typedefs import Handler

from draftmesh.errors import DraftmeshError
from draftmesh.shared.settings import ServiceStoreSettings
from draftmesh.shared.store.base import Store, read_secret, safe_id
from draftmesh.shared.store.files import private_folder, replace_file
from draftmesh.shared.tasks import repeating

INGEST = "ingest"
"""The name that an ingest server puts in its proofs. A worker uses its URL."""
_CHALLENGE, _PROOF = "X-Draftmesh-Challenge", "X-Draftmesh-Proof"
_OPEN_PATHS = ("/health", "/metrics")
_REFRESH_S, _LEAST_REFRESH_S = 1.0, 0.1


class MeshSecret:
    """The mesh's secret, read from the store and kept up to date.

    Each service also keeps a copy under --data-dir, and writes that copy back if the store loses the secret.
    """

    def __init__(self, settings: ServiceStoreSettings) -> None:
        self._copy = settings.data_path / "secrets" / safe_id(settings.redis_url or "")
        self._copied = ""
        with suppress(OSError):
            self._copied = read_secret(self._copy.read_bytes()) or ""
        # The previous secret stays valid, because the services do not all learn of a new one at the same moment.
        self._known = deque([settings.mesh_secret or self._copied or secrets.token_hex(32)], maxlen=2)
        self._store: Store | None = None
        self._refreshed_s = 0.0

    @property
    def value(self) -> str:
        return self._known[-1]

    @property
    def header(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.value}"}

    def keyed_hash(self, *parts: str | None) -> str:
        """Returns a hash that only the mesh's services can compute. Until the store answers, its key may be random."""
        # The parts are hashed as a list and those of `_proof` as a tuple, so the two inputs never coincide. Otherwise
        # anyone could obtain this hash by sending a challenge to `/health`.
        return hmac.digest(self.value.encode(), ascii(list(parts)).encode(), "sha256").hex()

    async def refresh(self, store: Store) -> None:
        self._refreshed_s = time.monotonic()
        if (stored := await store.secret(self.value)) != self.value:
            self._known.append(stored)
        if stored != self._copied:
            with suppress(OSError):
                replace_file(private_folder(self._copy.parent) / self._copy.name, stored.encode(), durable=False)
                self._copied = stored

    @asynccontextmanager
    async def following(self, store: Store) -> AsyncIterator[None]:
        self._store = store
        with suppress(DraftmeshError):  # The `repeating` task below logs the failure.
            await self.refresh(store)
        async with repeating("reading the mesh's secret", lambda: self.refresh(store), _REFRESH_S):
            yield

    def challenge(self) -> dict[str, str]:
        """Returns the headers that challenge a service on `/health`. Pass the response to `is_proved`."""
        return {_CHALLENGE: secrets.token_hex(16)}

    def is_proved(self, response: ClientResponse, name: str) -> bool:
        challenge, proofs = response.request_info.headers[_CHALLENGE], response.headers.get(_PROOF, "").split()
        return any(_equal(proof, _proof(secret, name, challenge)) for proof in proofs for secret in self._known)

    def guard(self, app: web.Application, name: Callable[[], str]) -> None:
        """Closes all routes but `/health` and `/metrics` to callers without the secret, and answers challenges."""

        @web.middleware
        async def require_secret(request: web.Request, handler: Handler) -> web.StreamResponse:
            resource = request.match_info.route.resource
            if not (resource and resource.canonical in _OPEN_PATHS) and not await self._accepts(request):
                message = "This service needs the mesh's secret as a bearer token; `draftmesh secret` prints it."
                raise DraftmeshError(message, status=401, code="invalid_api_key")
            return await handler(request)

        async def prove(request: web.Request, response: web.StreamResponse) -> None:
            if challenge := request.headers.get(_CHALLENGE):
                response.headers[_PROOF] = " ".join(_proof(secret, name(), challenge) for secret in self._known)

        app.middlewares.append(require_secret)
        app.on_response_prepare.append(prove)

    async def _accepts(self, request: web.Request) -> bool:
        given = request.headers.get("Authorization", "").partition(" ")[2].strip()
        if given and not self._knows(given) and self._store and time.monotonic() - self._refreshed_s > _LEAST_REFRESH_S:
            with suppress(DraftmeshError):  # The caller may have learned of a new secret first.
                await self.refresh(self._store)
        return self._knows(given)

    def _knows(self, given: str) -> bool:
        return any(_equal(given, secret) for secret in self._known)


def _proof(secret: str, name: str, challenge: str) -> str:
    """Answers a challenge. The service's name is hashed in, so an impostor cannot relay it to another service."""
    return hmac.digest(secret.encode(), ascii((name, challenge)).encode(), "sha256").hex()


def _equal(given: str, wanted: str) -> bool:
    return given.isascii() and hmac.compare_digest(given, wanted)
