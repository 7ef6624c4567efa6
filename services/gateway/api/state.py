"""What the gateway's handlers share."""

from collections import defaultdict
from contextlib import AsyncExitStack

from aiohttp import ClientSession, web
from aiohttp.typedefs import Handler

from draftmesh.services.gateway.api.files.reader import FileReader
from draftmesh.services.gateway.api.responses.memory import ResponseMemory
from draftmesh.services.gateway.generate import Result
from draftmesh.services.gateway.generation.request import Generation
from draftmesh.services.gateway.ingest_client import IngestClient
from draftmesh.services.gateway.served_model import ServedModel
from draftmesh.services.gateway.served_models import ServedModels
from draftmesh.services.gateway.stats import TenantStats
from draftmesh.shared.store.base import OPERATOR
from draftmesh.shared.traffic import TALLY

MODELS = web.AppKey("models", ServedModels)
STATS = web.AppKey("stats", TenantStats)
CLIENT = web.AppKey("client", ClientSession)
INGEST = web.AppKey("ingest", IngestClient)
FILES = web.AppKey("files", FileReader)
MEMORIES = web.AppKey[defaultdict[str, ResponseMemory]]("memories")
"""Each tenant's recent responses."""
TENANT = web.RequestKey("tenant", str)
MODEL = web.RequestKey("model", ServedModel)
HELD = web.RequestKey("held", AsyncExitStack)
"""What is released when the handler ends."""


@web.middleware
async def holding(request: web.Request, handler: Handler) -> web.StreamResponse:
    request[HELD] = held = AsyncExitStack()
    try:
        return await handler(request)
    finally:
        await held.aclose()


def model_of(request: web.Request) -> ServedModel:
    """Returns the model that `read_request` found for the body's `model`."""
    model: ServedModel = request[MODEL]
    return model


def tenant_of(request: web.Request) -> str:
    """The API key decides, never a header or field. Without keys, every client is the operator."""
    tenant: str = request.get(TENANT, OPERATOR)
    return tenant


async def generate(request: web.Request, generation: Generation, arrived_s: float) -> Result:
    result = await model_of(request).generator.generate(generation, request.app[CLIENT], arrived_s)
    request[TALLY] = result.tally
    return result
