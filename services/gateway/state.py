"""What the gateway's handlers share."""

from aiohttp import ClientSession, web

from draftmesh.services.gateway.answering.logprobs import Speller
from draftmesh.services.gateway.asking.prompts import PromptEncoder
from draftmesh.services.gateway.backends.failover import RetryBudget
from draftmesh.services.gateway.backends.pool import Pool
from draftmesh.services.gateway.ingest_client import IngestClient
from draftmesh.services.gateway.learning import Learner
from draftmesh.services.gateway.metrics import Metrics
from draftmesh.services.gateway.settings import GatewaySettings
from draftmesh.shared.store import OPERATOR

SETTINGS = web.AppKey("settings", GatewaySettings)
ENCODER = web.AppKey("encoder", PromptEncoder)
SPELLER = web.AppKey("speller", Speller)
POOL = web.AppKey("pool", Pool)
RETRIES = web.AppKey("retries", RetryBudget)
METRICS = web.AppKey("metrics", Metrics)
CLIENT = web.AppKey("client", ClientSession)
LEARNER = web.AppKey("learner", Learner)
SAMPLING_DEFAULTS = web.AppKey("sampling_defaults", dict[str, float])
INGEST = web.AppKey("ingest", IngestClient)
TENANT = web.RequestKey("tenant", str)


def tenant_of(request: web.Request) -> str:
    """Never taken from what a client says of itself: the key decides, and without keys all are the operator."""
    tenant: str = request.get(TENANT, OPERATOR)
    return tenant
