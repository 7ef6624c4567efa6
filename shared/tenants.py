"""How a gateway tells the ingest server whose request it relays. It passes on no such header from a client."""

from collections.abc import Mapping
from urllib.parse import quote, unquote

_HEADER = "X-Draftmesh-Tenant"


def tenant_header(tenant: str) -> dict[str, str]:
    return {_HEADER: quote(tenant, safe="")}


def tenant_from(headers: Mapping[str, str]) -> str:
    """Without the header it is the operator, whose name is empty."""
    return unquote(headers.get(_HEADER, ""))
