"""What the gateway's handlers share."""

from collections import defaultdict

from aiohttp import ClientSession, web

from draftmesh.services.gateway.api.files.reader import FileReader
from draftmesh.services.gateway.api.responses.memory import ResponseMemory
from draftmesh.services.gateway.backends.pool import Pool
from draftmesh.services.gateway.generate import Generator, Result
from draftmesh.services.gateway.generation.request import Generation
from draftmesh.services.gateway.ingest_client import IngestClient
from draftmesh.services.gateway.settings import GatewaySettings
from draftmesh.shared.store.base import OPERATOR
from draftmesh.shared.traffic import TALLY

SETTINGS = web.AppKey("settings", GatewaySettings)
GENERATOR = web.AppKey("generator", Generator)
POOL = web.AppKey("pool", Pool)
CLIENT = web.AppKey("client", ClientSession)
INGEST = web.AppKey("ingest", IngestClient)
FILES = web.AppKey("files", FileReader)
MEMORIES = web.AppKey[defaultdict[str, ResponseMemory]]("memories")
"""Each tenant's recent responses."""
TENANT = web.RequestKey("tenant", str)


def tenant_of(request: web.Request) -> str:
    """The API key decides, never a header or field. Without keys, every client is the operator."""
    tenant: str = request.get(TENANT, OPERATOR)
    return tenant


async def generate(request: web.Request, generation: Generation, arrived_s: float) -> Result:
    result = await request.app[GENERATOR].generate(generation, request.app[CLIENT], arrived_s)
    request[TALLY] = result.tally
    return result
