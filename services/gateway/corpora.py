"""The routes that manage corpora, relayed to the ingest server without holding an upload in memory."""

from aiohttp import ClientError, web
from yarl import URL

from draftmesh.services.gateway.state import CLIENT, SETTINGS, tenant_of
from draftmesh.shared.errors import DraftmeshError
from draftmesh.shared.tenants import tenant_header
from draftmesh.shared.traffic import request_id_header

_CORPUS = "/v1/corpora/{name:[^/]+}"
_REQUEST_HEADERS = ("Content-Type", "Content-Encoding", "Content-Length", "Origin")
_RESPONSE_HEADERS = ("Content-Type", "Retry-After")

routes = web.RouteTableDef()


@routes.get("/v1/corpora")
@routes.get(_CORPUS)
@routes.put(_CORPUS)
@routes.delete(_CORPUS)
@routes.post(f"{_CORPUS}/append")
@routes.post("/add_external_corpus")
@routes.post("/remove_external_corpus")
@routes.get("/list_external_corpora")
async def relay(request: web.Request) -> web.Response:
    ingest_url = request.app[SETTINGS].ingest_url
    if ingest_url is None:
        raise DraftmeshError("This gateway manages no corpora; start it with --ingest-url.", status=404)
    passed_on = {name: request.headers[name] for name in _REQUEST_HEADERS if name in request.headers}
    try:
        async with request.app[CLIENT].request(
            request.method,
            URL(ingest_url.rstrip("/") + request.rel_url.raw_path_qs, encoded=True),
            headers=passed_on | tenant_header(tenant_of(request)) | request_id_header(),
            data=request.content if request.body_exists else None,
            skip_auto_headers=["Content-Type"],
            allow_redirects=False,
        ) as answer:
            headers = {name: answer.headers[name] for name in _RESPONSE_HEADERS if name in answer.headers}
            return web.Response(status=answer.status, headers=headers, body=await answer.read())
    except ClientError:
        raise DraftmeshError("The ingest server does not answer; try again shortly.", status=503) from None
