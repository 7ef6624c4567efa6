"""Whether a request in Ollama's dialect may lose text that does not fit.

Ollama cuts such text unless `truncate` is false, and so answers about something other than what it was sent. Here the
request has to ask, or else the operator, on behalf of clients that cannot send the field.
"""

from aiohttp import web

TRUNCATES_UNASKED = web.AppKey("truncates_unasked", bool)


def may_truncate(request: web.Request, truncate: bool | None) -> bool:
    return request.app[TRUNCATES_UNASKED] if truncate is None else truncate
