"""The client for a --redis-url."""

from pathlib import Path
from urllib.parse import urlsplit

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import ConstantBackoff
from redis.credentials import CredentialProvider

from draftmesh.errors import DraftmeshError

_TIMEOUT_S = 5


class PasswordFileError(exceptions.RedisError):
    """The client closes a connection whose handshake failed only for errors of its own kind."""


class _PasswordFile(CredentialProvider):
    """Reads the file for each new connection, so that a new password needs no restart."""

    def __init__(self, path: Path, username: str) -> None:
        self._path, self._username = path, username

    async def get_credentials_async(self) -> tuple[str, str]:
        try:
            return self._username, self._path.read_text(encoding="utf-8-sig").rstrip("\n")
        except OSError as error:
            raise PasswordFileError(f"{self._path} cannot be read: {str(error.strerror).lower()}") from None
        except UnicodeDecodeError:
            raise PasswordFileError(f"{self._path} is not text in UTF-8") from None


def redis_client(url: str) -> tuple[Redis, str]:
    """Returns a client that has not connected yet, and the server's address for messages.

    Beside the options of redis-py, the URL's query may have `password_file`.
    """
    try:
        address = urlsplit(url)
        if "@" in address.path + address.query + address.fragment:
            raise ValueError("part of the password would be taken for the host, and shown in messages")
        options: dict[str, object] = {
            "max_connections": 16,
            "timeout": _TIMEOUT_S,
            "socket_timeout": _TIMEOUT_S,
            "socket_connect_timeout": _TIMEOUT_S,
            "retry": Retry(ConstantBackoff(0.05), retries=1),
            **parse_url(url),
        }
    except ValueError:
        raise DraftmeshError(
            "Invalid --redis-url: write it as redis://:password@host:6379, with the password percent-encoded."
        ) from None
    if path := options.pop("password_file", None):
        if "password" in options:
            raise DraftmeshError("--redis-url has both a password and a password_file; leave one out.")
        options["credential_provider"] = _PasswordFile(Path(str(path)), str(options.pop("username", "default")))
    pool = BlockingConnectionPool(**options)  # type: ignore[arg-type]
    return Redis.from_pool(pool), address.netloc.rpartition("@")[2] or address.path
