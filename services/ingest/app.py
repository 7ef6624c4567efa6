"""The ingest service: `/v1/corpora`, and the route by which gateways hand in outputs."""

import msgspec
from aiohttp import web
from prometheus_client import CollectorRegistry

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest import sglang
from draftmesh.services.ingest.corpora import CORPORA, Corpora
from draftmesh.services.ingest.metrics import IngestMetrics
from draftmesh.services.ingest.settings import IngestSettings
from draftmesh.shared.corpus_api import CorpusChange, CorpusList
from draftmesh.shared.learning import LEARN_PATH, Outputs
from draftmesh.shared.responses import json_response
from draftmesh.shared.secret import INGEST
from draftmesh.shared.service import service_app
from draftmesh.shared.store.base import not_found
from draftmesh.shared.wire import MSGPACK

_CORPUS = "/v1/corpora/{name:[^/]+}"
_MAX_BODY_BYTES = 8 << 20  # Uploads are streamed, and have a limit of their own.

routes = web.RouteTableDef()


@routes.get("/v1/corpora")
async def list_corpora(request: web.Request) -> web.Response:
    return json_response(CorpusList(data=await request.app[CORPORA].readable(request)))


@routes.get(_CORPUS)
async def get(request: web.Request) -> web.Response:
    name = request.match_info["name"]
    for corpus in await request.app[CORPORA].readable(request):
        if corpus.id == name:
            return json_response(corpus)
    raise not_found(name)


@routes.put(_CORPUS)
async def put(request: web.Request) -> web.Response:
    return json_response(await request.app[CORPORA].upload(request, request.match_info["name"], "replace"))


@routes.post(f"{_CORPUS}/append")
async def append(request: web.Request) -> web.Response:
    return json_response(await request.app[CORPORA].upload(request, request.match_info["name"], "append"))


@routes.patch(_CORPUS)
async def change(request: web.Request) -> web.Response:
    corpora = request.app[CORPORA]
    try:
        body = msgspec.json.decode(await request.read(), type=CorpusChange)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DraftmeshError(f'Send {{"shared": true}} or false: {error}.') from None
    return json_response(await corpora.share(corpora.key(request, request.match_info["name"]), body.shared))


@routes.delete(_CORPUS)
async def delete(request: web.Request) -> web.Response:
    corpora = request.app[CORPORA]
    return json_response(await corpora.delete(corpora.key(request, request.match_info["name"])))


@routes.post(LEARN_PATH)
async def learn(request: web.Request) -> web.Response:
    if request.content_type != MSGPACK:
        raise DraftmeshError(f"The body must be {MSGPACK}.", status=415)
    try:
        outputs = msgspec.msgpack.decode(await request.read(), type=Outputs)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DraftmeshError(f"Malformed outputs: {error}.") from None
    request.app[CORPORA].learned.add(outputs)
    return web.Response(status=202)


def create_app(settings: IngestSettings) -> web.Application:
    registry = CollectorRegistry()
    corpora = Corpora(settings, IngestMetrics(registry, settings.model_name))
    app = service_app(settings, registry, lambda: corpora.store_failure, max_body_bytes=_MAX_BODY_BYTES)
    app[CORPORA] = corpora
    corpora.secret.guard(app, lambda: INGEST)
    app.cleanup_ctx.append(corpora.connect)
    app.add_routes([*routes, *sglang.routes])
    return app
