"""/v1/corpora, relayed to the ingest server without holding an upload in memory."""

from aiohttp import ClientError, web
from yarl import URL

from draftmesh.services.gateway.state import CLIENT, SETTINGS
from draftmesh.shared.errors import DraftmeshError

_REQUEST_HEADERS = ("Content-Type", "Content-Encoding", "Content-Length")
_RESPONSE_HEADERS = ("Content-Type", "Retry-After", "Allow")

routes = web.RouteTableDef()


@routes.route("*", "/v1/corpora")
@routes.route("*", "/v1/corpora/{name}")
async def relay(request: web.Request) -> web.Response:
    ingest_url = request.app[SETTINGS].ingest_url
    if ingest_url is None:
        raise DraftmeshError("This gateway manages no corpora; start it with --ingest-url.", status=404)
    try:
        async with request.app[CLIENT].request(
            request.method,
            URL(ingest_url.rstrip("/") + request.rel_url.raw_path_qs, encoded=True),
            headers={name: request.headers[name] for name in _REQUEST_HEADERS if name in request.headers},
            data=request.content if request.body_exists else None,
            skip_auto_headers=["Content-Type"],
            allow_redirects=False,
        ) as answer:
            headers = {name: answer.headers[name] for name in _RESPONSE_HEADERS if name in answer.headers}
            return web.Response(status=answer.status, headers=headers, body=await answer.read())
    except ClientError:
        raise DraftmeshError("The ingest server does not answer; try again shortly.", status=503) from None
