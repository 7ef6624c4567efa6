"""HTTP requests to a server, with failures turned into one sentence."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import msgspec
from aiohttp import ClientError, ClientResponse, ClientSession, ClientTimeout, TCPConnector

from draftmesh.errors import DraftmeshError
from draftmesh.shared.error_body import error_from_response
from draftmesh.shared.tenants import key_header


class Server(NamedTuple):
    url: str
    api_key: str | None


@asynccontextmanager
async def client_of(url: str, api_key: str | None) -> AsyncIterator[tuple[ClientSession, str]]:
    """Yields a session that sends the key, and `url` without a trailing /v1."""
    if not url.startswith(("http://", "https://")):
        raise DraftmeshError(f"The URL {url!r} must start with http:// or https://.")
    timeout = ClientTimeout(total=None, sock_connect=10, sock_read=600)
    async with ClientSession(connector=TCPConnector(limit=0), timeout=timeout, headers=key_header(api_key)) as client:
        yield client, url.rstrip("/").removesuffix("/v1")


@asynccontextmanager
async def request(client: ClientSession, method: str, url: str, json: object = None) -> AsyncIterator[ClientResponse]:
    try:
        async with client.request(method, url, json=json) as response:
            if not response.ok:
                raise error_from_response(response.status, await response.read())
            yield response
    except (ClientError, msgspec.DecodeError, DraftmeshError) as error:
        status = error.status if isinstance(error, DraftmeshError) else 503
        raise DraftmeshError(f"{method} {url} failed: {str(error).rstrip('.')}.", status=status) from None
