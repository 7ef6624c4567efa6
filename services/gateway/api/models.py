"""/v1/models."""

import time

import msgspec
from aiohttp import web

from draftmesh.services.gateway.api.body import find_model
from draftmesh.services.gateway.api.state import MODELS
from draftmesh.services.gateway.model_status import State
from draftmesh.services.gateway.served_model import ServedModel
from draftmesh.shared.model_task import Task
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
    task: Task
    state: State
    memory_bytes: int | None
    """The part of the memory budget that the model takes while it is loaded. Only `draftmesh up` knows it."""
    expires_at: float | None
    """When the model will be unloaded if it stays idle, in Unix time."""


class ModelList(msgspec.Struct, frozen=True, kw_only=True):
    object: str = "list"
    data: list[ModelCard]
    models: tuple[()] = ()
    """Codex fails to read a list of models that lacks this field."""


def _card(model: ServedModel) -> ModelCard:
    status = model.status()
    return ModelCard(
        id=model.name,
        created=_STARTED,
        root=model.name,
        max_model_len=status.context_length,
        weights_id=status.weights_id,
        task=model.task,
        state=status.state,
        memory_bytes=status.memory_bytes,
        expires_at=status.expires,
    )


@routes.get("/v1/models")
async def list_models(request: web.Request) -> web.Response:
    await request.app[MODELS].refresh()
    return json_response(ModelList(data=list(map(_card, request.app[MODELS]))))


@routes.get("/v1/models/{name:.+}")
async def get_model(request: web.Request) -> web.Response:
    return json_response(_card(await find_model(request, request.match_info["name"])))
