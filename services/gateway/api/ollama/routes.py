"""All of the dialect's routes."""

from draftmesh.services.gateway.api.ollama import embeddings, generating, models
from draftmesh.services.gateway.api.ollama.answers import error_body

__all__ = ["PATH", "error_body", "routes"]

PATH = "/api/"

routes = [*generating.routes, *embeddings.routes, *models.routes]
