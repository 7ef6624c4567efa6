"""Tracks a service's open requests: limits their number, enforces deadlines, logs them and drains them at shutdown.

One sweep checks every deadline, so that reading or writing a chunk sets no timer.
"""

import asyncio
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Literal, get_args

import msgspec
import structlog
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, Counter, Gauge

from draftmesh.errors import DraftmeshError
from draftmesh.shared.priority import YIELDING_WEIGHT, is_background
from draftmesh.shared.responses import error_response, to_client_error
from draftmesh.shared.settings import ListenSettings
from draftmesh.shared.tally import Tally
from draftmesh.shared.tasks import repeating

Cut = Literal["stalled_sender", "stalled_reader", "deadline", "shutdown", "revoked"]

DRAINING = "draining"
"""The error code of a service that is shutting down."""
PROBES = ("/health", "/metrics", "/info")
"""The routes that are never counted as open requests, refused for load or logged."""
ERROR_EVENT = web.RequestKey[Callable[[DraftmeshError], bytes]]("error_event")
"""Encodes an error as a stream event. If a handler has not set it, a stream that fails has its connection cut."""

TALLY = web.RequestKey("tally", Tally)
"""The token counts for the request's log line. They are logged only once they have `request_seconds`."""

MODEL_NAME = web.RequestKey("model_name", str)
"""The name of the request's model, for its log line. It is an offered name, and never a client's text."""

TENANT_NAME = web.RequestKey("tenant_name", str)
"""Whose key the request came with, for its log line."""

_REQUEST_ID = "x-request-id"
_SWEEP_S = 0.25
_ERROR_FLUSH_TIMEOUT_S = 1.0
_BACKGROUND_SHARE = 0.75
_CLIENT_LEFT = 499  # As nginx logs it.

log = structlog.get_logger()


def request_id_header() -> dict[str, str]:
    """Returns the current request's id as a header, so that a service that is called logs the same id."""
    request_id = structlog.contextvars.get_contextvars().get("request_id")
    return {_REQUEST_ID: request_id} if request_id else {}


class _Exchange:
    """One request and its answer."""

    def __init__(self, request: web.Request, transport: asyncio.Transport) -> None:
        self.request = request
        self.transport = transport
        self.started_s = time.monotonic()
        self.response: web.StreamResponse | None = None
        """The response, set when its headers are about to be sent."""
        self.cut: Cut | None = None
        self.error: DraftmeshError | None = None
        self._handling: asyncio.Timeout | None = None
        self._moved_bytes = 0
        self._stalled_s = 0.0

    async def run(self, handler: Handler) -> web.StreamResponse:
        """Returns once the kernel has the whole answer, so deadlines and draining cover the sending too."""
        request = self.request
        try:
            async with asyncio.timeout(None) as self._handling:
                response = await handler(request)
        except Exception as failure:
            if isinstance(failure, ConnectionError) and self.transport.is_closing():
                raise  # The client has gone, so there is nobody to answer.
            self.error = self.error or to_client_error(request, failure)
            response = self.response or error_response(self.error, request)
            # A stream's headers have promised to keep the connection, and a client with another key may reuse it.
            if (self.cut or self.error.code == DRAINING) and not (self.cut == "revoked" and self.response):
                response.force_close()
            if self.response:
                if ERROR_EVENT not in request:
                    raise ConnectionAbortedError from None
                await response.write_eof(request[ERROR_EVENT](self.error))
        finally:
            self._handling = None
        if not isinstance(response, web.FileResponse):  # aiohttp prepares it again, which would send the file twice.
            await response.prepare(request)
            await response.write_eof()
        return response

    def stall(self, elapsed_s: float, limit_s: float) -> Cut | None:
        """Returns which side has stalled for `limit_s`, if any. Only time spent waiting for the client counts."""
        body, unsent = self.request.content, self.transport.get_write_buffer_size()
        moved_bytes = body.total_bytes + self.request.writer.output_size - unsent
        awaits_body = not body.is_eof() and self.transport.is_reading()
        if moved_bytes != self._moved_bytes or not (unsent or awaits_body):
            self._moved_bytes, self._stalled_s = moved_bytes, 0.0
        else:
            self._stalled_s += elapsed_s
        if self._stalled_s < limit_s:
            return None
        return "stalled_reader" if unsent else "stalled_sender"

    def end(self, cut: Cut, error: DraftmeshError) -> None:
        self.cut, self.error = cut, error
        if self._handling and not self.transport.get_write_buffer_size():
            self._handling.reschedule(0)
        else:
            self.transport.abort()  # `close` would wait for the client to read the buffered bytes.


_EXCHANGE = web.RequestKey("exchange", _Exchange)


def note_priority(request: web.Request, priority: int) -> None:
    """Lets background work take longer, since it may get only a small share of the time.

    It is refused once it holds most of --max-requests, so that the rest is left for others.
    """
    if is_background(priority) and _EXCHANGE in request:
        request.app[TRAFFIC].admit_background(request[_EXCHANGE])


class Traffic:
    def __init__(self, settings: ListenSettings, registry: CollectorRegistry, max_requests: int | None) -> None:
        self._settings = settings
        self._max_requests = max_requests
        self._draining = False
        self._open: set[_Exchange] = set()
        self._background: set[_Exchange] = set()
        self._idle = asyncio.Event()
        self._idle.set()
        self._busy = asyncio.Event()
        opened = Gauge("draftmesh_http_requests_open", "Requests being read, run or answered.", registry=registry)
        opened.set_function(lambda: len(self._open))
        cuts = Counter("draftmesh_http_requests_cut", "Requests that the server ended.", ["reason"], registry=registry)
        self._cuts = {reason: cuts.labels(reason) for reason in get_args(Cut)}

    def attach(self, app: web.Application) -> None:
        app[TRAFFIC] = self
        app.middlewares.insert(0, self._serve)
        app.on_response_prepare.append(_before_headers)
        app.cleanup_ctx.append(self._sweeping)

    def refuse_if_draining(self) -> None:
        if self._draining:
            raise DraftmeshError("This server is shutting down; try again.", status=503, code=DRAINING)

    def revoke(self, has_lost_key: Callable[[web.Request], bool]) -> None:
        """Ends the open requests whose key no longer holds, at whatever stage they are."""
        for exchange in self._open:
            if has_lost_key(exchange.request):
                self._end(exchange, "revoked", "The API key has been revoked.", 401, "invalid_api_key")

    def admit_background(self, exchange: _Exchange) -> None:
        if self._max_requests is not None and len(self._background) >= _BACKGROUND_SHARE * self._max_requests:
            message = f"The server has {len(self._background)} requests of low priority open; try again."
            raise DraftmeshError(message, status=429)
        self._background.add(exchange)

    async def drain(self, hurry: asyncio.Event) -> None:
        """Refuses new requests, and ends those that are still open after --drain-s, or once `hurry` is set."""
        self._draining = True
        log.info("draining", requests=len(self._open))
        waits = [asyncio.create_task(event.wait()) for event in (self._idle, hurry)]
        await asyncio.wait(waits, timeout=self._settings.drain_s, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()
        for exchange in self._open:
            self._end(exchange, "shutdown", "The server shut down before the answer was complete.", 503)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), _ERROR_FLUSH_TIMEOUT_S)

    @web.middleware
    async def _serve(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get(_REQUEST_ID, "")
        request_id = given if re.fullmatch(r"[ -~]{1,256}", given) else secrets.token_hex(16)
        # Log the route's pattern and not the path, since a path or a query may hold a key or other private text.
        route = resource.canonical if (resource := request.match_info.route.resource) else None
        with structlog.contextvars.bound_contextvars(request_id=request_id):
            if route not in PROBES:
                return await self._track(request, handler, route or _masked(request.path))
            try:
                return await handler(request)
            except Exception as failure:
                return error_response(to_client_error(request, failure))

    async def _track(self, request: web.Request, handler: Handler, route: str) -> web.StreamResponse:
        if (transport := request.transport) is None:
            return web.Response(status=_CLIENT_LEFT)
        exchange = request[_EXCHANGE] = _Exchange(request, transport)
        # With no write buffer allowed, the deadlines also cover the response's last bytes.
        transport.set_write_buffer_limits(0)

        async def admitting(request: web.Request) -> web.StreamResponse:
            self.refuse_if_draining()
            if self._max_requests is not None and len(self._open) > self._max_requests:
                raise DraftmeshError(f"The server has {self._max_requests} requests open; try again.", status=429)
            return await handler(request)

        self._open.add(exchange)
        self._idle.clear()
        self._busy.set()
        status = _CLIENT_LEFT
        try:
            response = await exchange.run(admitting)
            status = response.status
            return response
        except ConnectionError:
            transport.abort()
            return exchange.response or web.Response(status=_CLIENT_LEFT)
        finally:
            del request[_EXCHANGE]  # A cycle would keep the body until the next garbage collection.
            self._open.remove(exchange)
            self._background.discard(exchange)
            if not self._open:
                self._idle.set()
                self._busy.clear()
            # An error's message may quote the request, so only its code is logged.
            error, tally = exchange.error, request.get(TALLY)
            log.info(
                "request",
                method=request.method,
                route=route,
                status=error.status if error else status,
                seconds=round(time.monotonic() - exchange.started_s, 4),
                **({"tenant": request[TENANT_NAME]} if TENANT_NAME in request else {}),
                **({"model": request[MODEL_NAME]} if MODEL_NAME in request else {}),
                **({"code": error.code} if error and error.code else {}),
                **(_logged(tally) if tally and tally.request_seconds else {}),
            )

    async def _sweeping(self, app: web.Application) -> AsyncIterator[None]:
        async with repeating("checking deadlines", self._sweep, _SWEEP_S):
            yield

    async def _sweep(self) -> None:
        if not self._open:  # An idle service does not wake.
            await self._busy.wait()
            return
        now_s, stall_s, timeout_s = time.monotonic(), self._settings.stall_s, self._settings.request_timeout_s
        for exchange in self._open:
            if exchange.transport.is_closing() and not exchange.transport.get_write_buffer_size():
                continue
            # A stall is measured in sweeps and not by the clock, so that a pause of this process is not blamed on the
            # client.
            if stall := exchange.stall(_SWEEP_S, stall_s):
                self._end(exchange, stall, f"The request stalled for {stall_s:g} s; send it again.", 408)
            elif now_s - exchange.started_s > timeout_s * (1 + (exchange in self._background) / YIELDING_WEIGHT):
                self._end(exchange, "deadline", f"The request ran past --request-timeout-s, {timeout_s:g} s.", 504)

    def _end(self, exchange: _Exchange, cut: Cut, sentence: str, status: int, code: str | None = None) -> None:
        if not exchange.cut:
            self._cuts[cut].inc()
            exchange.end(cut, DraftmeshError(sentence, status=status, code=code or cut))
        elif cut == "stalled_reader":  # The client has not read the error either.
            exchange.transport.abort()


TRAFFIC = web.AppKey("traffic", Traffic)


def _logged(tally: Tally) -> dict[str, object]:
    """The names of corpora are private, and the line has the request's time already."""
    fields = msgspec.structs.asdict(tally)
    return {name: value for name, value in fields.items() if name not in ("by_corpus", "request_seconds")}


def _masked(path: str) -> str:
    """Masks an unknown path for the log. Only short words are kept, since any other part may be an API key."""
    parts = path.split("/", 5)[:5]
    return "/".join(part if re.fullmatch(r"[a-z_.-]{0,15}|v\d", part) else "*" for part in parts)


async def _before_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(request_id_header())
    if exchange := request.get(_EXCHANGE):
        exchange.response = response
