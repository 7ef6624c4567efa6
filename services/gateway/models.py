"""/v1/models."""

import time

from aiohttp import web

from draftmesh.services.gateway.state import POOL, SETTINGS
from draftmesh.shared.errors import DraftmeshError
from draftmesh.shared.service import json_response

_STARTED = int(time.time())

routes = web.RouteTableDef()


def require_model(app: web.Application, name: str | None) -> None:
    served = app[SETTINGS].model_name
    if name not in (None, served):
        message = f"The model {name!r:.200} is not served here; use {served!r}."
        raise DraftmeshError(message, status=404, param="model", code="model_not_found")


def _card(app: web.Application) -> dict[str, object]:
    name = app[SETTINGS].model_name
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "draftmesh",
        "root": name,
        "max_model_len": app[POOL].max_model_len() if app[POOL].ready() else None,
    }


@routes.get("/v1/models")
async def list_models(request: web.Request) -> web.Response:
    return json_response({"object": "list", "data": [_card(request.app)]})


@routes.get("/v1/models/{name:.+}")
async def get_model(request: web.Request) -> web.Response:
    require_model(request.app, request.match_info["name"])
    return json_response(_card(request.app))
