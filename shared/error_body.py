"""An error's form on the wire."""

import msgspec

from draftmesh.errors import DraftmeshError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ErrorDetail(msgspec.Struct, frozen=True):
    message: str
    type: str
    param: str | None = None
    code: str | None = None


class ErrorEnvelope(msgspec.Struct, frozen=True):
    """OpenAI's error body. Every service answers with it."""

    error: ErrorDetail


def envelope_of(error: DraftmeshError) -> ErrorEnvelope:
    kind = _TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return ErrorEnvelope(ErrorDetail(str(error), kind, error.param, error.code))


def error_from_response(status: int, body: bytes) -> DraftmeshError:
    """Rebuilds the error that another service answered with, so that the caller can raise it."""
    try:
        detail = msgspec.json.decode(body, type=ErrorEnvelope).error
    except msgspec.DecodeError:
        return DraftmeshError(f"The server answered with HTTP {status}.", status=status)
    return DraftmeshError(detail.message, status=status, param=detail.param, code=detail.code)
