"""JSON answers, and the one form that every service gives to an error."""

from collections.abc import Callable, Mapping

import msgspec
import structlog
from aiohttp import web

from draftmesh.errors import DraftmeshError
from draftmesh.shared.error_body import envelope_of

ERROR_SHAPES = web.AppKey[Mapping[str, Callable[[DraftmeshError], object]]]("error_shapes")
"""Maps a path prefix to the function that builds its error bodies, for routes that follow another API than OpenAI's."""

log = structlog.get_logger()


def json_response(body: object, *, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def error_response(error: DraftmeshError, request: web.Request | None = None) -> web.Response:
    shapes = request.app.get(ERROR_SHAPES, {}) if request is not None else {}
    shape = next(
        (shape for prefix, shape in shapes.items() if request is not None and request.path.startswith(prefix)),
        envelope_of,
    )
    response = json_response(shape(error), status=error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = "1"
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if error.code == "retries_exhausted":
        response.headers["x-should-retry"] = "false"  # Otherwise OpenAI's clients would retry the request twice more.
    if isinstance(error.__cause__, web.HTTPMethodNotAllowed):
        response.headers["Allow"] = error.__cause__.headers["Allow"]
    return response


def to_client_error(request: web.Request, failure: Exception) -> DraftmeshError:
    """Converts any exception to the error that the client is told.

    Call it inside the `except` block, so that an unexpected exception is logged with its traceback.
    """
    if isinstance(failure, DraftmeshError):
        return failure
    if isinstance(failure, web.HTTPError):
        detail = failure.text if failure.status == 413 else failure.reason
        error = DraftmeshError(f"{request.method} {request.path}: {detail}", status=failure.status)
        error.__cause__ = failure
        return error
    log.exception("request failed")
    return DraftmeshError("The server failed; its log has the cause.", status=500)
