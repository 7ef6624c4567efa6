"""The command line's calls to a gateway or an ingest server."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, BinaryIO, TypeVar
from urllib.parse import quote

import msgspec
from aiohttp import ClientError, ClientResponse, ClientSession, ClientTimeout, InvalidURL, NonHttpUrlClientError

from draftmesh.errors import DraftmeshError
from draftmesh.shared.corpus_api import JSON_LINES, Sharing
from draftmesh.shared.error_body import error_from_response
from draftmesh.shared.tenants import key_header

Answer = TypeVar("Answer")


async def call(
    method: str,
    url: str,
    *path: str,
    model_name: str | None,
    api_key: str | None,
    answer: type[Answer],
    body: BinaryIO | None = None,
    shared: Sharing = None,
) -> Answer:
    """Sends one request to `/v1/corpora` plus `path`, and decodes the response as `answer`.

    `body` is an upload in JSON Lines. `shared` goes in the query string of an upload; without a `body`, it is sent as
    the request's JSON.
    """
    target = "/".join(["/v1/corpora", *(quote(part, safe="") for part in path)])
    query = {"model": model_name} if model_name else {}
    change = None if body or shared is None else {"shared": shared}
    if body and shared is not None:
        query["shared"] = str(shared).lower()
    headers = {"Content-Type": JSON_LINES} if body else {}
    async with request(method, url, target, api_key, headers, params=query, data=body, json=change) as response:
        return await decoded(response, answer, url)


@asynccontextmanager
async def request(
    method: str, url: str, path: str, api_key: str | None, headers: dict[str, str] | None = None, **options: Any
) -> AsyncIterator[ClientResponse]:
    """Yields the response if its status is 200, and turns any failure into one sentence. `options` go to aiohttp."""
    target, headers = url.rstrip("/").removesuffix("/v1") + path, key_header(api_key) | (headers or {})
    try:
        async with (
            ClientSession(timeout=ClientTimeout(total=None, sock_connect=10)) as client,
            client.request(method, target, headers=headers, **options) as response,
        ):
            if response.status == 401 and not api_key:
                raise DraftmeshError(
                    f"{url} needs a key; give --api-key or set DRAFTMESH_API_KEY. "
                    "For an ingest server, use the key that `draftmesh secret` prints.",
                    status=401,
                )
            if response.status != 200:
                raise error_from_response(response.status, await response.read())
            yield response
    except (InvalidURL, NonHttpUrlClientError):
        raise DraftmeshError(f"Invalid value {url!r} for --url: write it as http://host:8000.") from None
    except ClientError as error:
        action = "upload" if options.get("data") else "request"
        raise DraftmeshError(f"The {action} to {url} failed: {str(error).rstrip('.')}.", status=503) from None


async def decoded(response: ClientResponse, answer: type[Answer], url: str) -> Answer:
    try:
        return msgspec.json.decode(await response.read(), type=answer)
    except msgspec.DecodeError:
        raise DraftmeshError(f"{url} did not answer as draftmesh does; check --url.") from None
