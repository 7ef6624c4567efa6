"""Calls to the ingest server."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from aiohttp import ClientError, ClientResponse, ClientSession, ClientTimeout
from yarl import URL

from draftmesh.errors import DraftmeshError
from draftmesh.shared.secret import INGEST, MeshSecret
from draftmesh.shared.tenants import model_headers

# A server that is frozen or cut off leaves its connections open. A build may take long, but this answer does not.
_PROBE_TIMEOUT = ClientTimeout(sock_connect=5, sock_read=15)


class IngestClient:
    def __init__(self, url: str, secret: MeshSecret, headers: Mapping[str, str] | None = None) -> None:
        self._url = url.rstrip("/")
        self._secret = secret
        self._headers = headers or {}

    def for_model(self, name: str, source: str) -> "IngestClient":
        """Returns a client whose calls are about this model."""
        return IngestClient(self._url, self._secret, model_headers(name, source))

    @asynccontextmanager
    async def request(
        self, client: ClientSession, method: str, raw_path: str, headers: Mapping[str, str], data: object
    ) -> AsyncIterator[ClientResponse]:
        """Sends a request to the ingest server, but only after that has proved that it belongs to the mesh."""
        try:
            challenge = self._secret.challenge()
            async with client.get(f"{self._url}/health", headers=challenge, timeout=_PROBE_TIMEOUT) as health:
                await health.read()
            if not self._secret.is_proved(health, INGEST):
                message = "The ingest server does not have the mesh's secret; give it the gateway's store and release."
                raise DraftmeshError(message, status=503)
            async with client.request(
                method,
                URL(self._url + raw_path, encoded=True),
                headers={**headers, **self._headers, **self._secret.header},
                data=data,
                skip_auto_headers=["Content-Type"],
                allow_redirects=False,
            ) as response:
                yield response
        except ClientError:
            raise DraftmeshError("The ingest server does not answer; try again shortly.", status=503) from None
