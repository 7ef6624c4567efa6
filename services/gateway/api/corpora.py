"""The routes that manage corpora and heads, relayed to the ingest server without holding a file in memory."""

from contextlib import AbstractAsyncContextManager

from aiohttp import ClientResponse, web

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.state import CLIENT, INGEST, tenant_of
from draftmesh.shared.head_api import HEAD_CONTENT_PATH, HEADS_PATH, OWN_HEAD_PATH
from draftmesh.shared.tenants import tenant_header
from draftmesh.shared.traffic import request_id_header

_CORPUS = "/v1/corpora/{name:[^/]+}"
_REQUEST_HEADERS = ("Content-Type", "Content-Encoding", "Content-Length", "If-Match", "If-None-Match")
_RESPONSE_HEADERS = ("Content-Type", "Retry-After", "ETag")

routes = web.RouteTableDef()


@routes.get("/v1/corpora")
@routes.get(_CORPUS)
@routes.put(_CORPUS)
@routes.patch(_CORPUS)
@routes.delete(_CORPUS)
@routes.post(f"{_CORPUS}/append")
@routes.post("/add_external_corpus")
@routes.post("/remove_external_corpus")
@routes.get("/list_external_corpora")
@routes.get(HEADS_PATH)
@routes.put(OWN_HEAD_PATH)
@routes.patch(OWN_HEAD_PATH)
@routes.delete(OWN_HEAD_PATH)
async def relay(request: web.Request) -> web.Response:
    async with _ask_ingest(request) as answer:
        return web.Response(status=answer.status, headers=_headers_of(answer), body=await answer.read())


@routes.get(HEAD_CONTENT_PATH)
async def relay_download(request: web.Request) -> web.StreamResponse:
    async with _ask_ingest(request) as answer:
        response = web.StreamResponse(status=answer.status, headers=_headers_of(answer))
        response.content_length = answer.content_length
        await response.prepare(request)
        async for chunk in answer.content.iter_any():
            await response.write(chunk)
        await response.write_eof()
        return response


def _ask_ingest(request: web.Request) -> AbstractAsyncContextManager[ClientResponse]:
    if (ingest := request.app.get(INGEST)) is None:
        raise DraftmeshError("This gateway manages no corpora or heads; start it with --ingest-url.", status=404)
    passed_on = {name: request.headers[name] for name in _REQUEST_HEADERS if name in request.headers}
    passed_on |= tenant_header(tenant_of(request)) | request_id_header()
    body = request.content if request.body_exists else None
    return ingest.request(request.app[CLIENT], request.method, request.rel_url.raw_path_qs, passed_on, body)


def _headers_of(answer: ClientResponse) -> dict[str, str]:
    return {name: answer.headers[name] for name in _RESPONSE_HEADERS if name in answer.headers}
