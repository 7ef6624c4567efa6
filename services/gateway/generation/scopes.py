"""Scopes, which decide the requests that share cached prefixes and draft history."""

from dataclasses import dataclass

from draftmesh.shared.secret import MeshSecret
from draftmesh.shared.store.base import OPERATOR


@dataclass(frozen=True)
class Scopes:
    """Names each scope by a keyed hash.

    kv-index tells any caller whether a prompt is cached in a given scope, so the name of a scope must be impossible to
    guess. The key is the mesh's secret, which makes all gateways of a mesh agree on the names.
    """

    secret: MeshSecret
    has_keys: bool
    """Whether the gateway asks for API keys. If it does, the operator's prompts are as private as a tenant's."""

    def of(self, tenant: str, cache_salt: str | None) -> str:
        """No choice of salt gives another tenant's scope. The empty scope is the one that outside routers can score."""
        if tenant == OPERATOR and cache_salt is None and not self.has_keys:
            return ""
        return self.secret.keyed_hash("scope", tenant, cache_salt)
