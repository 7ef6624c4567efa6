"""The headers that say whose request it is: a client's to a gateway, and the gateway's to the ingest server."""

from collections.abc import Mapping
from urllib.parse import quote, unquote

from draftmesh.errors import DraftmeshError

_HEADER = "X-Draftmesh-Tenant"


def key_header(api_key: str | None) -> dict[str, str]:
    key = (api_key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise DraftmeshError("The API key has a character that is not printable ASCII; check --api-key.")
    return {"Authorization": f"Bearer {key}"} if key else {}


def tenant_header(tenant: str) -> dict[str, str]:
    """Returns the header that names the tenant to the ingest server. A gateway never forwards a client's own."""
    return {_HEADER: quote(tenant, safe="")}


def tenant_from(headers: Mapping[str, str]) -> str:
    """Returns the tenant that the header names. Without the header it is the operator, whose name is empty."""
    return unquote(headers.get(_HEADER, ""))
