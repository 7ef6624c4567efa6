"""A tenant's head for the commands, in the store itself or through a server."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any

from aiohttp import ClientResponse

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.client import decoded, request
from draftmesh.shared.head_api import (
    HEAD_CONTENT_PATH,
    HEAD_TYPE,
    HEADS_PATH,
    OWN_HEAD_PATH,
    HeadDeletion,
    HeadInfo,
    HeadList,
)
from draftmesh.shared.head_file import MAX_HEAD_BYTES, read_head
from draftmesh.shared.settings import StoreSettings
from draftmesh.shared.store import open_store
from draftmesh.shared.store.base import HEAD_CHANGED, OPERATOR
from draftmesh.shared.store.files import os_errors, partial_file
from draftmesh.shared.store.heads import TenantHeads


class ServerHeads:
    """`TenantHeads` by way of a gateway or an ingest server. The key decides the tenant."""

    def __init__(self, url: str, api_key: str | None, model_name: str) -> None:
        self._url, self._api_key = url, api_key
        self._query = {"model": model_name} if model_name else {}

    async def list(self) -> HeadList:
        async with self._request("GET", HEADS_PATH) as response:
            return await decoded(response, HeadList, self._url)

    async def download(self, path: Path) -> None:
        async with self._request("GET", HEAD_CONTENT_PATH) as response:
            with partial_file(path) as partial:
                with partial.open("wb") as file:
                    while file.tell() <= MAX_HEAD_BYTES and (chunk := await _next_chunk(response, self._url)):
                        await asyncio.to_thread(file.write, chunk)
                await asyncio.to_thread(read_head, partial, subject=f"What {self._url} sent")
                partial.replace(path)

    async def publish(self, path: Path, *, generation: str, replaces: str | None, shared: bool = False) -> HeadInfo:
        await asyncio.to_thread(read_head, path)  # A bad file is refused by its name, and before a long upload.
        query = {"generation": generation, "shared": str(shared).lower()}
        headers = {"Content-Type": HEAD_TYPE} | ({"If-Match": f'"{replaces}"'} if replaces else {"If-None-Match": "*"})
        try:
            with os_errors(f"read {path}"), path.open("rb") as body:
                async with self._request("PUT", OWN_HEAD_PATH, query, headers=headers, data=body) as response:
                    return await decoded(response, HeadInfo, self._url)
        except DraftmeshError as error:
            if error.status == 412:
                raise DraftmeshError(str(error), status=409, code=HEAD_CHANGED) from None
            raise

    async def share(self, shared: bool) -> HeadInfo:
        async with self._request("PATCH", OWN_HEAD_PATH, json={"shared": shared}) as response:
            return await decoded(response, HeadInfo, self._url)

    async def delete(self) -> HeadDeletion:
        async with self._request("DELETE", OWN_HEAD_PATH) as response:
            return await decoded(response, HeadDeletion, self._url)

    def _request(
        self, method: str, path: str, query: dict[str, str] | None = None, **options: Any
    ) -> AbstractAsyncContextManager[ClientResponse]:
        return request(method, self._url, path, self._api_key, params=self._query | (query or {}), **options)


async def _next_chunk(response: ClientResponse, url: str) -> bytes:
    try:
        return await response.content.readany()
    except OSError:  # Otherwise it would be reported as a fault of the local disk.
        raise DraftmeshError(f"The download from {url} was cut short.", status=503) from None


@asynccontextmanager
async def open_heads(
    settings: StoreSettings,
    *,
    model_name: str,
    tenant: str = OPERATOR,
    url: str | None = None,
    api_key: str | None = None,
) -> AsyncIterator[TenantHeads | ServerHeads]:
    """With a `url`, `model_name` may be empty."""
    if url:
        yield ServerHeads(url, api_key, model_name)
        return
    async with open_store(settings) as store:
        yield TenantHeads(store, model_name, tenant)
