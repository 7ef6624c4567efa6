"""`keep_alive`, which says how long a model stays loaded after a request."""

import re
from typing import Annotated

from aiohttp import web
from msgspec import Meta

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.state import MODELS, model_of, tenant_of
from draftmesh.shared.store.base import OPERATOR

KeepAlive = Annotated[
    float | Annotated[str, Meta(max_length=64)] | None,
    Meta(description='Seconds, or a duration such as "10m"; 0 unloads, and less pins. Only the operator\'s counts.'),
]

FOREVER_S = 200 * 365 * 86400.0
"""A longer time counts as no limit. Go's durations end at 292 years."""
_UNITS_S = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_TERM = re.compile(f"({_NUMBER})({'|'.join(_UNITS_S)})")
_DURATION = re.compile(f"[-+]?(?:{_TERM.pattern})+")


def seconds_of(keep_alive: float | str | None) -> float | None:
    """Returns a negative number for no limit."""
    if keep_alive is None:
        return None
    seconds = _parse(keep_alive) if isinstance(keep_alive, str) else keep_alive
    return seconds if 0 <= seconds < FOREVER_S else -1.0


async def unload(request: web.Request) -> bool:
    """Unloads the request's model. A tenant's request changes nothing, and gets False."""
    if is_operator := tenant_of(request) == OPERATOR:
        await request.app[MODELS].unload(model_of(request))
    return is_operator


def _parse(text: str) -> float:
    if re.fullmatch(f"[-+]?{_NUMBER}", text):
        return float(text)
    if not _DURATION.fullmatch(text):
        message = f'`keep_alive` must be seconds, or a duration such as "90s", "10m" or "1h30m", not {text!r}.'
        raise DraftmeshError(message, param="keep_alive")
    seconds = sum(float(number) * _UNITS_S[unit] for number, unit in _TERM.findall(text))
    return -seconds if text.startswith("-") else seconds
