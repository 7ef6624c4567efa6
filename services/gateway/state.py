"""What the gateway's handlers share."""

from aiohttp import ClientSession, web

from draftmesh.services.gateway.metrics import Metrics
from draftmesh.services.gateway.pool import WorkerPool
from draftmesh.services.gateway.prompts import PromptEncoder
from draftmesh.services.gateway.settings import GatewaySettings

SETTINGS = web.AppKey("settings", GatewaySettings)
ENCODER = web.AppKey("encoder", PromptEncoder)
POOL = web.AppKey("pool", WorkerPool)
METRICS = web.AppKey("metrics", Metrics)
CLIENT = web.AppKey("client", ClientSession)
