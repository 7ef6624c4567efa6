"""The headers that say whose request it is, and for which model: to a gateway, and from there to the ingest server."""

from collections.abc import Mapping
from urllib.parse import quote, unquote

from draftmesh.errors import DraftmeshError

_HEADER = "X-Draftmesh-Tenant"
_MODEL, _MODEL_SOURCE = "X-Draftmesh-Model", "X-Draftmesh-Model-Source"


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


def model_headers(name: str, source: str) -> dict[str, str]:
    """`source` is where the model's tokenizer is, as --model would name it. A gateway never forwards a client's own."""
    return {_MODEL: quote(name, errors="surrogateescape"), _MODEL_SOURCE: quote(source, errors="surrogateescape")}


def model_from(headers: Mapping[str, str]) -> tuple[str, str] | None:
    """Returns the name and the source that `model_headers` were given."""
    name, source = (unquote(headers.get(header, ""), errors="surrogateescape") for header in (_MODEL, _MODEL_SOURCE))
    return (name, source) if name and source else None
