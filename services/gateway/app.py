"""The gateway's application."""

from collections import defaultdict
from collections.abc import AsyncIterator
from functools import partial

from aiohttp import ClientSession, ClientTimeout, DummyCookieJar, TCPConnector, web

from draftmesh.services.gateway import playground
from draftmesh.services.gateway.api import auth, chat, completions, corpora, infill, models, openapi, tokenize
from draftmesh.services.gateway.api.anthropic import routes as anthropic
from draftmesh.services.gateway.api.body import MAX_BODY_BYTES
from draftmesh.services.gateway.api.browsers import BrowserPolicy
from draftmesh.services.gateway.api.files.reader import FileReader
from draftmesh.services.gateway.api.responses import routes as responses
from draftmesh.services.gateway.api.responses.memory import ResponseMemory
from draftmesh.services.gateway.api.state import (
    CLIENT,
    FILES,
    GENERATOR,
    INGEST,
    MEMORIES,
    POOL,
    SETTINGS,
    tenant_of,
)
from draftmesh.services.gateway.backends.failover import RetryBudget
from draftmesh.services.gateway.backends.pool import Pool
from draftmesh.services.gateway.backends.vocabulary import Vocabulary
from draftmesh.services.gateway.generate import Generator
from draftmesh.services.gateway.generation.scopes import Scopes
from draftmesh.services.gateway.ingest_client import IngestClient
from draftmesh.services.gateway.keys import load_keys
from draftmesh.services.gateway.learning import Learner
from draftmesh.services.gateway.metrics import Metrics
from draftmesh.services.gateway.output.token_bytes import TokenBytes
from draftmesh.services.gateway.prompt.encoder import PromptEncoder
from draftmesh.services.gateway.request_log import RequestLog
from draftmesh.services.gateway.settings import GatewaySettings
from draftmesh.services.gateway.stats import TenantStats
from draftmesh.shared.model_files import open_model
from draftmesh.shared.responses import ERROR_SHAPES, json_response
from draftmesh.shared.secret import MeshSecret
from draftmesh.shared.service import Status, service_app
from draftmesh.shared.store import open_store
from draftmesh.shared.tasks import repeating
from draftmesh.shared.traffic import PROBES


def create_app(settings: GatewaySettings) -> web.Application:
    keys = load_keys(settings)
    files = open_model(settings.model)
    encoder = PromptEncoder(files)
    fingerprint = files.tokenizer_fingerprint
    secret = MeshSecret(settings)
    pool = Pool(settings, fingerprint, Vocabulary.of(encoder.tokenizer, files.end_token_ids), secret)
    retries = RetryBudget(settings.max_requests)
    metrics = Metrics(settings.metrics_prefix, settings.model_name, pool, retries)

    app = service_app(
        settings,
        metrics.registry,
        pool.unready_reason,
        max_body_bytes=MAX_BODY_BYTES,
        max_requests=settings.max_requests,
    )
    app[SETTINGS], app[POOL] = settings, pool
    app[FILES], app[MEMORIES] = FileReader(), defaultdict(ResponseMemory)
    app[ERROR_SHAPES] = {anthropic.PATH: anthropic.error_body}
    if settings.ingest_url:
        app[INGEST] = IngestClient(settings.ingest_url, secret)
    app[GENERATOR] = Generator(
        encoder=encoder,
        token_bytes=TokenBytes(encoder.tokenizer),
        sampling_defaults=files.sampling_defaults,
        scopes=Scopes(secret, settings.has_keys),
        pool=pool,
        retries=retries,
        metrics=metrics,
        learner=Learner(app[INGEST] if settings.learn else None, fingerprint),
        stats=TenantStats(),
        request_log=RequestLog(settings.request_log, encoder.tokenizer, files.end_token_ids),
    )
    BrowserPolicy(settings).attach(app)
    if keys:
        app.middlewares.append(auth.requiring(keys))
    app.cleanup_ctx.append(partial(_connections, secret=secret))

    async def count_response(request: web.Request, response: web.StreamResponse) -> None:
        if request.path not in PROBES:
            metrics.count_response(response.status)

    app.on_response_prepare.append(count_response)
    for module in chat, completions, responses, anthropic, infill, models, corpora, tokenize, playground:
        app.add_routes(module.routes)
    app.router.add_get("/openapi.json", openapi.describing())
    app.router.add_get("/v1/stats", _stats)
    app.router.add_post("/flush_cache", _flush_cache)
    app.router.add_post("/reset_prefix_cache", _flush_cache)
    return app


async def _connections(app: web.Application, secret: MeshSecret) -> AsyncIterator[None]:
    settings, pool = app[SETTINGS], app[POOL]
    # The defaults (100 connections, 5 minutes in all) would queue and cut streams.
    timeout = ClientTimeout(total=None, sock_connect=5)
    async with (
        ClientSession(connector=TCPConnector(limit=0), timeout=timeout, cookie_jar=DummyCookieJar()) as client,
        open_store(settings) as store,
        secret.following(store),
        # Its own loop, so that a store that hangs does not hold up the probes.
        repeating("finding workers", partial(pool.discover, store), pool.poll_interval_s),
        pool.probing(),
        app[GENERATOR].learner.sending(client),
        app[GENERATOR].request_log.writing(),
    ):
        app[CLIENT] = client
        yield


async def _stats(request: web.Request) -> web.Response:
    return json_response(request.app[GENERATOR].stats.of(tenant_of(request)))


async def _flush_cache(request: web.Request) -> web.Response:
    await request.app[POOL].flush_caches(request.app[CLIENT])
    return json_response(Status("ok"))
