"""`draftmesh health`. A supervisor may run it every few seconds, so it imports neither aiohttp nor a service."""

from http.client import HTTPException
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

from draftmesh.errors import DraftmeshError
from draftmesh.shared.error_body import error_from_response

_TIMEOUT_S = 5


def health(*, url: str = "http://127.0.0.1:8000") -> None:
    """Exit with 0 if a service is ready, and otherwise with 1 and the reason.

    Parameters
    ----------
    url
        The address of a gateway, worker, ingest server or kv-index.
    """
    if not url.startswith(("http://", "https://")):
        raise DraftmeshError(f"Invalid value {url!r} for --url: expected http://HOST:PORT.")
    direct = build_opener(ProxyHandler({}))  # A container's HTTP_PROXY is for downloads, and cannot reach its loopback.
    try:
        direct.open(f"{url.rstrip('/')}/health", timeout=_TIMEOUT_S).close()
    except HTTPError as error:
        raise DraftmeshError(f"{url} is not ready: {error_from_response(error.code, error.read())}") from None
    except (OSError, HTTPException, ValueError) as error:
        raise DraftmeshError(f"No answer from {url}: {getattr(error, 'reason', error)}.") from None
    print("ok")
