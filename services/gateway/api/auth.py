"""Who may call what. With keys, whatever is not named here needs one, so a new route starts out closed."""

from base64 import b64decode
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.state import TENANT, tenant_of
from draftmesh.services.gateway.keys import Keys
from draftmesh.shared.responses import error_response
from draftmesh.shared.store.base import OPERATOR
from draftmesh.shared.tally import ADMIN
from draftmesh.shared.traffic import MODEL_NAME, TENANT_NAME, TRAFFIC

OPEN_PATHS = ("/health", "/metrics")
ADMIN_PATHS = ("/flush_cache", "/reset_prefix_cache")
PAGE_PATHS = ("/", "/playground", "/playground/", "/playground/{name}")
"""The playground's paths. A browser opens them and cannot add a bearer header, so they also take the key as an HTTP
Basic password.

No other route may: a browser repeats that password by itself, also in requests that another site makes it send.
"""
_KEY = web.RequestKey("api_key", str)
_LOAD_FAILURES = ("model_load_failed", "model_unreadable")
"""The codes of errors whose messages may name the server's files."""


def require_keys(app: web.Application, keys: Keys) -> None:
    """Checks each request's key, and ends the request if the key is revoked or goes to another tenant meanwhile."""

    def end_revoked() -> None:
        app[TRAFFIC].revoke(lambda request: _KEY in request and keys.tenant(request[_KEY]) != request[TENANT])

    async def following(_: web.Application) -> AsyncIterator[None]:
        async with keys.following(end_revoked):
            yield

    app.middlewares.extend([_requiring(keys), _hiding_paths])
    app.cleanup_ctx.append(following)


def _requiring(keys: Keys) -> Middleware:
    @web.middleware
    async def require_key(request: web.Request, handler: Handler) -> web.StreamResponse:
        # The route that matched decides, so no spelling of a path can mean one thing here and another to the router.
        resource = request.match_info.route.resource
        path = resource.canonical if resource else None
        if path in PAGE_PATHS:
            if keys.tenant(_page_key(request)) is None:
                return _ask_for_password()
        elif path not in OPEN_PATHS:
            request[_KEY], request[TENANT] = _authenticate(request, keys)
            request[TENANT_NAME] = request[TENANT] or ADMIN
            if path in ADMIN_PATHS and request[TENANT] != OPERATOR:
                raise DraftmeshError(f"{path} needs the admin key.", status=403)
        return await handler(request)

    return require_key


@web.middleware
async def _hiding_paths(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Only the admin is told why a model cannot be loaded. A tenant could not act on it anyway."""
    try:
        return await handler(request)
    except DraftmeshError as error:
        if error.code not in _LOAD_FAILURES or tenant_of(request) == OPERATOR:
            raise
        message = f"{request.get(MODEL_NAME, 'The model')} could not be loaded; the server's log has the cause."
        raise DraftmeshError(message, status=error.status, param=error.param, code=error.code) from None


def _page_key(request: web.Request) -> str:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":
        try:
            return b64decode(given).partition(b":")[2].decode().strip()
        except ValueError:
            return ""
    return given.strip() if scheme.lower() == "bearer" else ""


def _ask_for_password() -> web.Response:
    problem = "The playground needs an API key as the password, with any user name."
    response = error_response(DraftmeshError(problem, status=401, code="invalid_api_key"))
    response.headers["WWW-Authenticate"] = 'Basic realm="draftmesh: the password is your API key"'
    return response


def _authenticate(request: web.Request, keys: Keys) -> tuple[str, str]:
    """Returns the key that the request is known by, and its tenant."""
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    given = [key] * (scheme.lower() == "bearer") + request.headers.getall("x-api-key", [])[:1]
    for each in given:  # Anthropic's clients may send both headers, with a placeholder in one of them.
        if (tenant := keys.tenant(each.strip())) is not None:
            return each.strip(), tenant
    problem = (
        "The API key is not valid." if given else "This server needs an API key, sent as `Authorization: Bearer KEY`."
    )
    raise DraftmeshError(problem, status=401, code="invalid_api_key")
