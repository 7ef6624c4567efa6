"""Which web pages may call the gateway."""

import ipaddress
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.auth import OPEN_PATHS
from draftmesh.services.gateway.settings import GatewaySettings
from draftmesh.shared.service import is_loopback

_ALWAYS_LOCAL = ("localhost", "host.docker.internal")
_PREFLIGHT_MAX_AGE_S = 600
_ORIGIN_IS_ALLOWED = web.RequestKey("origin_is_allowed", bool)


def is_trusted_origin(request: web.Request) -> bool:
    """Whether the request comes from no browser, or from a page that would pass a preflight.

    A browser names the page's origin in every POST, and a page can neither remove nor change these headers.
    """
    is_from_browser = "Origin" in request.headers or "Sec-Fetch-Site" in request.headers
    return not is_from_browser or bool(request.get(_ORIGIN_IS_ALLOWED))


class BrowserPolicy:
    """Checks where a request comes from.

    A gateway without keys trusts whoever reaches it, and a browser on this machine can reach it for any web page. The
    `Origin` header shows a cross-site request, and `Host` shows DNS rebinding.
    """

    def __init__(self, settings: GatewaySettings) -> None:
        self._has_keys = settings.has_keys
        self._origins = {origin.lower().rstrip("/") for origin in settings.cors_origin}
        self._hosts = {*_ALWAYS_LOCAL, *map(str.lower, settings.allowed_host)}
        self._checks_host = not settings.has_keys and (bool(settings.allowed_host) or is_loopback(settings.host))

    def attach(self, app: web.Application) -> None:
        """Call this before adding the check of API keys, since a browser's preflight request carries no key."""
        app.middlewares.append(self._guard)
        app.on_response_prepare.append(self._add_headers)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        host = _host_of(f"//{request.host}")
        if self._checks_host and request.path not in OPEN_PATHS and not self._is_own_host(host):
            message = f"This server does not answer to the name {host!r:.100}; add it with --allowed-host."
            raise DraftmeshError(message, status=403, code="host_not_allowed")
        if (origin := request.headers.get("Origin")) is None:
            return await handler(request)
        request[_ORIGIN_IS_ALLOWED] = self._allows(origin)
        is_preflight = request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers
        if not self._allows(origin) and (is_preflight or (not self._has_keys and _is_foreign_page(request, origin))):
            message = f"Pages at {origin!r:.100} may not call this server; allow them with --cors-origin."
            raise DraftmeshError(message, status=403, code="origin_not_allowed")
        if not is_preflight:
            return await handler(request)
        allowed = {
            "Access-Control-Allow-Methods": "GET, POST, PUT, PATCH, DELETE",
            "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", ""),
            "Access-Control-Max-Age": str(_PREFLIGHT_MAX_AGE_S),
        }
        return web.Response(status=204, headers=allowed)

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add("Vary", "Origin")
        if (origin := request.headers.get("Origin")) and self._allows(origin):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "x-request-id, x-should-retry, retry-after, etag"

    def _allows(self, origin: str) -> bool:
        host = _host_of(origin)
        is_local = origin.startswith(("http://", "https://")) and (is_loopback(host) or host.endswith(".localhost"))
        return origin.isascii() and (is_local or not self._origins.isdisjoint({"*", origin.lower()}))

    def _is_own_host(self, host: str) -> bool:
        try:
            ipaddress.ip_address(host)  # DNS rebinding needs a host name.
        except ValueError:
            return host.endswith(".localhost") or not self._hosts.isdisjoint({"*", host})
        return True


def _is_foreign_page(request: web.Request, origin: str) -> bool:
    """Only http and https origins count.

    Other schemes belong to extensions and desktop programs, which the user has installed.
    """
    scheme, _, address = origin.partition("://")
    is_own = address == request.host or request.headers.get("Sec-Fetch-Site") == "same-origin"
    return scheme in ("http", "https", "null") and not is_own


def _host_of(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""
