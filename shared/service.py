"""Running an aiohttp service: its socket, logs, error envelope, probes and shutdown."""

import asyncio
import ipaddress
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable

import msgspec
import structlog
import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.aiohttp import make_aiohttp_handler

from draftmesh.shared.errors import DraftmeshError
from draftmesh.shared.settings import ListenSettings

OWN_URL = web.AppKey("own_url", str)
"""Where other services reach this one. Set before the application starts."""

log = structlog.get_logger()


class Status(msgspec.Struct, frozen=True):
    status: str


def json_response(body: object, *, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def error_response(error: DraftmeshError) -> web.Response:
    response = json_response(error.envelope(), status=error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = "1"
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except DraftmeshError as error:
        return error_response(error)
    except web.HTTPError as error:
        detail = error.text if error.status == 413 else error.reason
        response = error_response(DraftmeshError(f"{request.method} {request.path}: {detail}", status=error.status))
        if "Allow" in error.headers:
            response.headers["Allow"] = error.headers["Allow"]
        return response
    except ConnectionResetError:
        raise  # The client has gone, so there is nobody to answer.
    except Exception:
        log.exception("request failed", path=request.path)
        return error_response(DraftmeshError("The server failed; its log has the cause.", status=500))


def service_app(
    registry: CollectorRegistry, unready_reason: Callable[[], str | None], *, max_body_bytes: int = 1 << 20
) -> web.Application:
    """An application with JSON errors, `/metrics`, and a `/health` that fails while `unready_reason` gives one."""

    async def health(request: web.Request) -> web.Response:
        if reason := unready_reason():
            raise DraftmeshError(reason, status=503)
        return json_response(Status("ok"))

    ProcessCollector(registry=registry)
    app = web.Application(middlewares=[_errors_as_json], client_max_size=max_body_bytes)
    app.router.add_get("/health", health)
    app.router.add_get("/metrics", make_aiohttp_handler(registry))
    return app


def refuse_exposure(settings: ListenSettings, *, has_keys: bool | None = None) -> None:
    """Call it before listening. `has_keys` is None for a service that cannot check any."""
    if has_keys or settings.allow_unauthenticated or _is_loopback(settings.host):
        return
    keys = "" if has_keys is None else "give --api-keys-file, or "
    raise DraftmeshError(
        f"With --host {settings.host!r}, other machines could use this service without a key; "
        f"{keys}pass --allow-unauthenticated if the network is private."
    )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = os.strerror(error.errno).lower() if error.errno and error.errno > 0 else "unknown host"
        raise DraftmeshError(f"Cannot listen on {host}:{port} ({cause}); choose another --port or --host.") from None


def run_service(
    name: str, settings: ListenSettings, create_app: Callable[[], web.Application], *, has_keys: bool | None = None
) -> None:
    """Serves until SIGINT or SIGTERM. The port is claimed first, so a clash shows before a slow `create_app`."""
    refuse_exposure(settings, has_keys=has_keys)
    _configure_logs()
    with listen(settings.host, settings.port) as sock:
        app = create_app()
        app[OWN_URL] = _own_url(sock)
        uvloop.run(_serve(name, app, sock))


def _own_url(sock: socket.socket) -> str:
    host, port = sock.getsockname()[:2]
    if host in ("0.0.0.0", "::"):
        host = socket.gethostbyname(socket.gethostname())
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _configure_logs() -> None:
    """JSON lines, or plain text on a terminal. Tracebacks omit locals, which hold prompts."""
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.dev.ConsoleRenderer() if sys.stderr.isatty() else structlog.processors.JSONRenderer(),
        ],
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )
    # aiohttp logs the line of a request that it cannot parse, and that line may hold a key.
    logging.getLogger("aiohttp.server").addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
    )


async def _serve(name: str, app: web.Application, sock: socket.socket) -> None:
    stop = asyncio.Event()
    for signum in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signum, stop.set)
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,  # Otherwise a handler runs on after its client has left.
        auto_decompress=False,  # aiohttp inflates without a limit, and takes a cut gzip body for a whole one.
        keepalive_timeout=75,
        shutdown_timeout=5,
    )
    try:
        await runner.setup()
        await web.SockSite(runner, sock, backlog=2048).start()
        log.info("listening", service=name, url=app[OWN_URL])
        await stop.wait()
    finally:
        await runner.cleanup()
