"""The gateway's application."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable
from functools import partial

from aiohttp import web

from draftmesh.services.gateway import playground
from draftmesh.services.gateway.api import (
    auth,
    chat,
    completions,
    corpora,
    embeddings,
    infill,
    models,
    openapi,
    rerank,
    tokenize,
)
from draftmesh.services.gateway.api.anthropic import routes as anthropic
from draftmesh.services.gateway.api.body import MAX_BODY_BYTES, find_model
from draftmesh.services.gateway.api.browsers import BrowserPolicy
from draftmesh.services.gateway.api.files.reader import FileReader
from draftmesh.services.gateway.api.ollama import routes as ollama
from draftmesh.services.gateway.api.ollama.truncation import TRUNCATES_UNASKED
from draftmesh.services.gateway.api.responses import routes as responses
from draftmesh.services.gateway.api.responses.memory import ResponseMemory
from draftmesh.services.gateway.api.state import (
    CLIENT,
    FILES,
    INGEST,
    MEMORIES,
    MODEL,
    MODELS,
    STATS,
    holding,
    tenant_of,
)
from draftmesh.services.gateway.backends.connections import backend_client
from draftmesh.services.gateway.discovered_models import DiscoveredModels
from draftmesh.services.gateway.ingest_client import IngestClient
from draftmesh.services.gateway.keys import load_keys
from draftmesh.services.gateway.launched_models import LaunchedModels
from draftmesh.services.gateway.request_log import LogFile
from draftmesh.services.gateway.served_model import Shared
from draftmesh.services.gateway.settings import GatewaySettings
from draftmesh.services.gateway.stats import TenantStats
from draftmesh.shared.prefix_folder import PrefixFolder
from draftmesh.shared.responses import ERROR_SHAPES, json_response
from draftmesh.shared.secret import MeshSecret
from draftmesh.shared.service import Status, service_app
from draftmesh.shared.store import open_store
from draftmesh.shared.traffic import PROBES

_ROUTES = (
    chat,
    completions,
    responses,
    anthropic,
    ollama,
    infill,
    embeddings,
    rerank,
    models,
    corpora,
    tokenize,
    playground,
)


def create_app(settings: GatewaySettings) -> web.Application:
    keys = load_keys(settings)
    secret, stats = MeshSecret(settings), TenantStats()
    ingest = IngestClient(settings.ingest_url, secret) if settings.ingest_url else None
    request_log = LogFile(settings.request_log) if settings.request_log else None
    shared, launcher_url = (
        Shared(secret=secret, ingest=ingest, stats=stats, request_log=request_log),
        settings.launcher_url,
    )
    served = LaunchedModels(settings, shared, launcher_url) if launcher_url else DiscoveredModels(settings, shared)

    app = service_app(
        settings,
        served.metrics.registry,
        served.unready_reason,
        max_body_bytes=MAX_BODY_BYTES,
        max_requests=settings.max_requests,
    )
    app[MODELS], app[STATS] = served, stats
    app[FILES], app[MEMORIES] = FileReader(), defaultdict(ResponseMemory)
    app[TRUNCATES_UNASKED] = settings.ollama_truncate
    app[ERROR_SHAPES] = {anthropic.PATH: anthropic.error_body, ollama.PATH: ollama.error_body}
    if ingest:
        app[INGEST] = ingest
    BrowserPolicy(settings).attach(app)
    if keys:
        auth.require_keys(app, keys)
    app.middlewares.append(holding)
    app.cleanup_ctx.append(partial(_connections, settings=settings, secret=secret))
    app.on_response_prepare.append(_count_response)
    for module in _ROUTES:
        app.add_routes(module.routes)
    app.router.add_get("/openapi.json", openapi.describing())
    app.router.add_get("/v1/stats", _stats)
    app.router.add_post("/flush_cache", partial(_flush_cache, cache_dir=settings.cache_dir))
    app.router.add_post("/reset_prefix_cache", partial(_flush_cache, cache_dir=settings.cache_dir))
    return app


async def _connections(app: web.Application, settings: GatewaySettings, secret: MeshSecret) -> AsyncIterator[None]:
    async with (
        backend_client() as client,
        open_store(settings) as store,
        secret.following(store),
        app[MODELS].serving(store, client),
    ):
        app[CLIENT] = client
        yield


async def _count_response(request: web.Request, response: web.StreamResponse) -> None:
    if request.path not in PROBES:
        served = request.app[MODELS]
        model = request.get(MODEL, served.default)
        (model.metrics if model else served.metrics).count_response(response.status)


async def _stats(request: web.Request) -> web.Response:
    name = (await find_model(request, given)).name if (given := request.query.get("model")) else None
    return json_response(request.app[STATS].of(tenant_of(request), name))


async def _flush_cache(request: web.Request, cache_dir: str | None) -> web.Response:
    """A model that is not loaded has a cache only on disk. One that fails does not keep the others from a flush."""
    name = request.query.get("model")
    named = [await find_model(request, name, "generate")] if name else request.app[MODELS]
    caching = [each for each in named if each.task == "generate" and each.status().state not in ("unloaded", "loading")]
    flushes: list[Awaitable[object]] = [model.pool.flush_caches(request.app[CLIENT]) for model in caching]
    if cache_dir:
        flushes.append(asyncio.to_thread(PrefixFolder(cache_dir).erase, next(iter(named)).name if name else None))
    for outcome in await asyncio.gather(*flushes, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
    return json_response(Status("ok"))
