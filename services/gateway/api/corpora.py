"""The routes that manage corpora and heads, relayed to the ingest server without holding a file in memory."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import ClientResponse, web

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.body import find_model, hold_model
from draftmesh.services.gateway.api.state import CLIENT, INGEST, MODELS, tenant_of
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


@asynccontextmanager
async def _ask_ingest(request: web.Request) -> AsyncIterator[ClientResponse]:
    if (ingest := request.app.get(INGEST)) is None:
        raise DraftmeshError("This gateway manages no corpora or heads; start it with --ingest-url.", status=404)
    models, url, given = request.app[MODELS], request.rel_url, request.query.get("model")
    if given and (own := models.default) and given == own.settings.model and not models.get(given):
        given = own.name  # `draftmesh ingest` may know the model only by what --model names.
    # The ingest server takes any model in the store, so only the gateway can keep its clients to those that it offers.
    model = await find_model(request, given, "generate")
    ingest = ingest.for_model(model.name, model.settings.model)
    if model is not models.default:  # An ingest server of an earlier release then refuses it, and mixes nothing up.
        url = url.update_query(model=model.name)
    if (request.method, request.path) == ("PUT", OWN_HEAD_PATH):  # A head is checked against a running worker.
        await hold_model(request)
    passed_on = {name: request.headers[name] for name in _REQUEST_HEADERS if name in request.headers}
    passed_on |= tenant_header(tenant_of(request)) | request_id_header()
    body = request.content if request.body_exists else None
    async with ingest.request(request.app[CLIENT], request.method, url.raw_path_qs, passed_on, body) as answer:
        yield answer


def _headers_of(answer: ClientResponse) -> dict[str, str]:
    return {name: answer.headers[name] for name in _RESPONSE_HEADERS if name in answer.headers}
