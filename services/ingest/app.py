"""The ingest service: `/v1/corpora`, `/v1/heads`, and the route by which gateways hand in outputs."""

import msgspec
from aiohttp import web
from prometheus_client import CollectorRegistry

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest import heads, sglang
from draftmesh.services.ingest.corpora import CORPORA, Corpora
from draftmesh.services.ingest.models import IngestModels
from draftmesh.services.ingest.preconditions import Preconditions
from draftmesh.services.ingest.settings import IngestSettings
from draftmesh.shared.corpus_api import CorpusChange, CorpusInfo, CorpusList
from draftmesh.shared.learning import LEARN_PATH, Outputs
from draftmesh.shared.responses import json_response
from draftmesh.shared.secret import INGEST
from draftmesh.shared.service import service_app
from draftmesh.shared.store.base import not_found, stored_name
from draftmesh.shared.wire import MSGPACK

_CORPUS = "/v1/corpora/{name:[^/]+}"
_MAX_BODY_BYTES = 8 << 20  # Uploads are streamed, and have a limit of their own.

routes = web.RouteTableDef()


@routes.get("/v1/corpora")
async def list_corpora(request: web.Request) -> web.Response:
    corpora = request.app[CORPORA]
    listed = await corpora.readable(request)
    return json_response(CorpusList(data=listed, max_upload_bytes=corpora.settings.max_upload_bytes))


@routes.get(_CORPUS)
async def get(request: web.Request) -> web.Response:
    corpora = {corpus.id: corpus for corpus in await request.app[CORPORA].readable(request)}
    if (name := stored_name(request.match_info["name"], corpora)) not in corpora:
        raise not_found(name)
    return _response_with_etag(corpora[name])


@routes.put(_CORPUS)
async def put(request: web.Request) -> web.Response:
    return _response_with_etag(await request.app[CORPORA].upload(request, request.match_info["name"], "replace"))


@routes.post(f"{_CORPUS}/append")
async def append(request: web.Request) -> web.Response:
    return _response_with_etag(await request.app[CORPORA].upload(request, request.match_info["name"], "append"))


@routes.patch(_CORPUS)
async def change(request: web.Request) -> web.Response:
    corpora = request.app[CORPORA]
    try:
        body = msgspec.json.decode(await request.read(), type=CorpusChange)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DraftmeshError(f'Send {{"shared": true}} or false: {error}.') from None
    key = await corpora.key(request, request.match_info["name"])
    return _response_with_etag(await corpora.share(key, body.shared, Preconditions.of(request.headers)))


@routes.delete(_CORPUS)
async def delete(request: web.Request) -> web.Response:
    corpora = request.app[CORPORA]
    key = await corpora.key(request, request.match_info["name"])
    return json_response(await corpora.delete(key, Preconditions.of(request.headers)))


@routes.post(LEARN_PATH)
async def learn(request: web.Request) -> web.Response:
    if request.content_type != MSGPACK:
        raise DraftmeshError(f"The body must be {MSGPACK}.", status=415)
    try:
        outputs = msgspec.msgpack.decode(await request.read(), type=Outputs)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DraftmeshError(f"Malformed outputs: {error}.") from None
    models = request.app[CORPORA].models
    await models.learn(await models.of(request), outputs)
    return web.Response(status=202)


def _response_with_etag(corpus: CorpusInfo) -> web.Response:
    response = json_response(corpus)
    response.etag = corpus.version
    return response


def create_app(settings: IngestSettings) -> web.Application:
    registry = CollectorRegistry()
    corpora = Corpora(settings, IngestModels(settings, registry))
    app = service_app(settings, registry, lambda: corpora.store_failure, max_body_bytes=_MAX_BODY_BYTES)
    app[CORPORA] = corpora
    corpora.secret.guard(app, lambda: INGEST)
    app.cleanup_ctx.append(corpora.connect)
    app.add_routes([*routes, *sglang.routes, *heads.routes])
    return app
