"""The routes that manage corpora, relayed to the ingest server without holding an upload in memory."""

from aiohttp import web

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.state import CLIENT, INGEST, tenant_of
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
async def relay(request: web.Request) -> web.Response:
    if (ingest := request.app.get(INGEST)) is None:
        raise DraftmeshError("This gateway manages no corpora; start it with --ingest-url.", status=404)
    passed_on = {name: request.headers[name] for name in _REQUEST_HEADERS if name in request.headers}
    passed_on |= tenant_header(tenant_of(request)) | request_id_header()
    body = request.content if request.body_exists else None
    async with ingest.request(
        request.app[CLIENT], request.method, request.rel_url.raw_path_qs, passed_on, body
    ) as answer:
        headers = {name: answer.headers[name] for name in _RESPONSE_HEADERS if name in answer.headers}
        return web.Response(status=answer.status, headers=headers, body=await answer.read())
