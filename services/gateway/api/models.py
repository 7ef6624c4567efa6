"""/v1/models."""

import time

import msgspec
from aiohttp import web

from draftmesh.services.gateway.api.state import MODELS
from draftmesh.services.gateway.served_model import ServedModel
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
    """Codex fails to read a list of models that lacks this field."""


def _card(model: ServedModel) -> ModelCard:
    name, pool = model.name, model.pool
    max_model_len = pool.max_model_len() if pool.ready() else None
    weights_id = next((info.weights_id for info in pool.worker_infos()), None)
    return ModelCard(id=name, created=_STARTED, root=name, max_model_len=max_model_len, weights_id=weights_id)


@routes.get("/v1/models")
async def list_models(request: web.Request) -> web.Response:
    return json_response(ModelList(data=list(map(_card, request.app[MODELS]))))


@routes.get("/v1/models/{name:.+}")
async def get_model(request: web.Request) -> web.Response:
    return json_response(_card(request.app[MODELS].find(request.match_info["name"])))
