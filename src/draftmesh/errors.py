"""The error that users are meant to read, and its form on the wire."""

import msgspec

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ErrorDetail(msgspec.Struct, frozen=True):
    message: str
    type: str
    param: str | None = None
    code: str | None = None


class ErrorEnvelope(msgspec.Struct, frozen=True):
    """OpenAI's error body. Every service answers with it."""

    error: ErrorDetail


class DraftmeshError(Exception):
    """A fault that one sentence explains.

    The command line prints the sentence without a traceback; a service sends it with `status`.
    """

    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def envelope(self) -> ErrorEnvelope:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return ErrorEnvelope(ErrorDetail(str(self), kind, self.param, self.code))


def context_overflow(max_model_len: int, excess: str, param: str | None = None) -> DraftmeshError:
    """Clients look for OpenAI's words in it, and then trim the prompt or fall back to another model."""
    message = f"This model's maximum context length is {max_model_len} tokens, but {excess}."
    return DraftmeshError(message, param=param, code="context_length_exceeded")


def error_from_response(status: int, body: bytes) -> DraftmeshError:
    """The error that another service answered with, ready to be raised again."""
    try:
        detail = msgspec.json.decode(body, type=ErrorEnvelope).error
    except msgspec.DecodeError:
        return DraftmeshError(f"The server answered with HTTP {status}.", status=status)
    return DraftmeshError(detail.message, status=status, param=detail.param, code=detail.code)
