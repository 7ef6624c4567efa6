"""The kv_index service: `POST /v1/score`, over an index that its subscribers keep current."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

import msgspec
from aiohttp import web
from prometheus_client import CollectorRegistry

from draftmesh.cython_ext.kv.block_index import BlockIndex
from draftmesh.errors import DraftmeshError
from draftmesh.services.kv_index.metrics import IndexMetrics
from draftmesh.services.kv_index.settings import KvIndexSettings
from draftmesh.services.kv_index.stream import Sink
from draftmesh.services.kv_index.subscriber import Connector, Listener
from draftmesh.services.kv_index.workers import following_workers
from draftmesh.shared.kv_score import ScoreReply, ScoreRequest
from draftmesh.shared.responses import json_response
from draftmesh.shared.service import service_app

SINK = web.AppKey("sink", Sink)

_MAX_BODY_BYTES = 16 << 20
_REQUEST = msgspec.json.Decoder(ScoreRequest)


async def score(request: web.Request) -> web.Response:
    try:
        prompt = _REQUEST.decode(await request.read())
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DraftmeshError(f"Malformed request: {error}.") from None
    sink = request.app[SINK]
    with sink.metrics.lookup_latency.time():
        scores = sink.index.score(prompt.model, prompt.token_ids, cache_salt=prompt.cache_salt or None)
    return json_response(ScoreReply(scores=scores, block_size=sink.index.block_size))


def create_app(settings: KvIndexSettings) -> web.Application:
    registry = CollectorRegistry()
    index = BlockIndex(settings.block_size, tier_weights=settings.tier_weights, max_bytes=settings.max_index_bytes)
    sink = Sink(index, IndexMetrics(index, registry), settings.max_frame_bytes)
    feeds = settings.feeds

    async def subscriptions(app: web.Application) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for endpoint in settings.bind:
                await stack.enter_async_context(Listener(sink, endpoint, settings).running())
            for feed in feeds:
                for rank in range(feed.ranks):
                    await stack.enter_async_context(Connector(sink, feed, rank, settings.model_name).running())
            await stack.enter_async_context(following_workers(sink, settings, settings.model_name))
            yield

    app = service_app(settings, registry, lambda: None, max_body_bytes=_MAX_BODY_BYTES)
    app[SINK] = sink
    app.cleanup_ctx.append(subscriptions)
    app.router.add_post("/v1/score", score)
    return app
