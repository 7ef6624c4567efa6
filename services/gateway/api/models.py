"""/v1/models."""

import time

import msgspec
from aiohttp import web

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.state import POOL, SETTINGS
from draftmesh.shared.responses import json_response

_STARTED = int(time.time())

routes = web.RouteTableDef()


class ModelCard(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    object: str = "model"
    created: int
    owned_by: str = "draftmesh"
    root: str
    max_model_len: int | None
    weights_id: str | None
    """The identity of the weights that the ready workers have, which changes with --quantize too."""


class ModelList(msgspec.Struct, frozen=True, kw_only=True):
    object: str = "list"
    data: list[ModelCard]
    models: tuple[()] = ()
    """Codex fails to read a list without it."""


def require_model(app: web.Application, name: str | None) -> None:
    served = app[SETTINGS].model_name
    if name not in (None, served):
        message = f"The model {name!r:.200} is not served here; use {served!r}."
        raise DraftmeshError(message, status=404, param="model", code="model_not_found")


def _card(app: web.Application) -> ModelCard:
    name = app[SETTINGS].model_name
    max_model_len = app[POOL].max_model_len() if app[POOL].ready() else None
    weights_id = next((info.weights_id for info in app[POOL].worker_infos()), None)
    return ModelCard(id=name, created=_STARTED, root=name, max_model_len=max_model_len, weights_id=weights_id)


@routes.get("/v1/models")
async def list_models(request: web.Request) -> web.Response:
    return json_response(ModelList(data=[_card(request.app)]))


@routes.get("/v1/models/{name:.+}")
async def get_model(request: web.Request) -> web.Response:
    require_model(request.app, request.match_info["name"])
    return json_response(_card(request.app))
