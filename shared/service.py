"""Running an aiohttp service: its socket, logs, probes and shutdown."""

import asyncio
import ctypes
import gc
import ipaddress
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
import structlog
import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CollectorRegistry, ProcessCollector, disable_created_metrics
from prometheus_client.aiohttp import make_aiohttp_handler

from draftmesh.errors import DraftmeshError
from draftmesh.shared.own_address import own_url
from draftmesh.shared.responses import json_response
from draftmesh.shared.settings import ListenSettings
from draftmesh.shared.traffic import TRAFFIC, Traffic

OWN_URL = web.AppKey("own_url", str)
"""The URL at which other services reach this one. It is set before the application starts."""
_WANTED_FILES = 1 << 16
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

log = structlog.get_logger()


class Status(msgspec.Struct, frozen=True):
    status: str


def service_app(
    settings: ListenSettings,
    registry: CollectorRegistry,
    unready_reason: Callable[[], str | None],
    *,
    max_body_bytes: int,
    max_requests: int | None = None,
) -> web.Application:
    """Creates an application with the `Traffic` middleware, `/metrics` and `/health`.

    `/health` answers 503 while `unready_reason` returns a reason.
    """
    traffic = Traffic(settings, registry, max_requests)

    async def health(request: web.Request) -> web.Response:
        traffic.refuse_if_draining()
        if reason := unready_reason():
            raise DraftmeshError(reason, status=503)
        return json_response(Status("ok"))

    ProcessCollector(registry=registry)
    app = web.Application(client_max_size=max_body_bytes)
    traffic.attach(app)
    app.router.add_get("/health", health)
    app.router.add_get("/metrics", make_aiohttp_handler(registry))
    return app


def refuse_exposure(settings: ListenSettings, *, has_keys: bool | None = None) -> None:
    """Raises if the service would listen beyond loopback without checking keys.

    `has_keys` is None for a service that does not support API keys at all.
    """
    if has_keys or settings.allow_unauthenticated or is_loopback(settings.host):
        return
    keys = "" if has_keys is None else "give --api-keys-file, or "
    raise DraftmeshError(
        f"With --host {settings.host!r}, other machines could use this service without a key; "
        f"{keys}pass --allow-unauthenticated if the network is private."
    )


def is_loopback(host: str) -> bool:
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
    """Serves until a signal arrives, then drains.

    The port is bound first, so that a port already in use is reported before a slow `create_app`.
    """
    refuse_exposure(settings, has_keys=has_keys)
    _configure_logs()
    disable_created_metrics()  # type: ignore[no-untyped-call]
    raise_open_files_limit()
    with listen(settings.host, settings.port) as sock:
        app = create_app()
        app[OWN_URL] = own_url(*sock.getsockname()[:2])
        gc.freeze()  # Otherwise every full collection would walk all imported modules while the streams wait.
        uvloop.run(_serve(name, app, sock))


def raise_open_files_limit() -> None:
    """Raises the soft limit on open files, which is usually 1,024: each stream takes two sockets at the gateway."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # The kernel may allow less than the hard limit says.
        wanted = max(soft, _WANTED_FILES) if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def limit_free_memory() -> None:
    """Fixes glibc's thresholds, which it would raise until each thread kept up to 64 MB that no trimming reaches."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for parameter in _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD:
            mallopt(parameter, 1 << 20)


def release_free_memory() -> None:
    """Gives freed memory back to the system. glibc would keep what a dropped tokenizer took, up to hundreds of MB."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def stop_signals() -> tuple[asyncio.Event, asyncio.Event]:
    """Returns an event for a graceful stop, and one for a forced stop that a second Ctrl-C sets.

    A second SIGTERM forces nothing, because one shutdown may deliver it twice.
    """
    stop, hurry = asyncio.Event(), asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, lambda: (hurry if stop.is_set() else stop).set())
    return stop, hurry


def _configure_logs() -> None:
    """Logs JSON lines, or plain text on a terminal. Tracebacks omit local variables, which hold prompts."""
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


def _log_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """uvloop reports each failed lookup of a name whose caller has timed out. The timeout is in the log already."""
    error = context.get("exception")
    if not (isinstance(error, socket.gaierror) and type(context.get("future")) is asyncio.Future):
        log.error(context["message"], exc_info=error)


async def _serve(name: str, app: web.Application, sock: socket.socket) -> None:
    asyncio.get_running_loop().set_exception_handler(_log_loop_error)
    stop, hurry = stop_signals()
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,  # Otherwise a handler runs on after its client has left.
        auto_decompress=False,  # aiohttp decompresses without a limit, and accepts a truncated gzip body.
        keepalive_timeout=75,
        shutdown_timeout=1,  # Draining has ended the requests by then.
    )
    try:
        await runner.setup()
        await web.SockSite(runner, sock, backlog=2048).start()
        log.info("listening", service=name, url=app[OWN_URL])
        await stop.wait()
        await app[TRAFFIC].drain(hurry)
    finally:
        await runner.cleanup()
