"""API keys: reading them, and finding whose one is. No message here shows a line of the file, which may hold a key."""

import hmac
import re
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.settings import ApiSettings
from draftmesh.shared.store.base import OPERATOR
from draftmesh.shared.store.files import os_errors

_TENANT = re.compile(r"[A-Za-z0-9._@-]{1,64}")
_TENANT_RULE = "1 to 64 letters, digits or ._@-"
_KEY = re.compile(r"[A-Za-z0-9._~+/=-]{16,512}")
_KEY_RULE = "16 to 512 letters, digits or ._~+/=-"


class Keys:
    """Keys are looked up by a fixed-size hash under a random secret, so timing says nothing of how near a guess was."""

    def __init__(self, tenants: Mapping[str, str]) -> None:
        self._secret = secrets.token_bytes(32)
        self._tenants = {self._digest(key): tenant for key, tenant in tenants.items()}

    def tenant(self, key: str) -> str | None:
        """Returns the key's tenant: `OPERATOR` for the admin key, and None for an unknown key."""
        return self._tenants.get(self._digest(key))

    def _digest(self, key: str) -> bytes:
        return hmac.digest(self._secret, key.encode(errors="surrogatepass"), "sha256")


def load_keys(settings: ApiSettings) -> Keys | None:
    """Returns None if the settings ask for no keys."""
    if not settings.has_keys:
        return None
    tenants = {} if settings.api_keys_file is None else _read_file(Path(settings.api_keys_file).expanduser())
    if settings.admin_key is not None:
        admin_key = settings.admin_key.strip()  # A secret that was made from a file ends in a line break.
        if not _KEY.fullmatch(admin_key):
            raise DraftmeshError(f"The admin key must be {_KEY_RULE}; `openssl rand -hex 24` makes one.")
        if admin_key in tenants:
            raise DraftmeshError(f"The admin key is also in {settings.api_keys_file}; give the admin a key of its own.")
        tenants[admin_key] = OPERATOR
    return Keys(tenants)


def _read_file(path: Path) -> dict[str, str]:
    tenants: dict[str, str] = {}
    first_lines: dict[str, int] = {}
    for number, words in _entries(path):
        where = f"Line {number} of {path}"
        if len(words) != 2:
            raise DraftmeshError(f"{where} must hold two words: a tenant's name, then its key.")
        tenant, key = words
        if not _TENANT.fullmatch(tenant):
            raise DraftmeshError(f"{where} must start with a tenant's name of {_TENANT_RULE}.")
        if not _KEY.fullmatch(key):
            raise DraftmeshError(f"{where} must end with a key of {_KEY_RULE}, without quotes.")
        if first_lines.setdefault(key, number) != number:
            raise DraftmeshError(f"{where} repeats the key of line {first_lines[key]}.")
        tenants[key] = tenant
    if not tenants:
        raise DraftmeshError(f"{path} holds no key; add a line with a tenant's name, then its key.")
    return tenants


def _entries(path: Path) -> Iterator[tuple[int, list[str]]]:
    try:
        with os_errors(f"read the API keys in {path}"):
            text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DraftmeshError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    for number, line in enumerate(text.split("\n"), 1):
        if words := re.split(r"(?:^|\s)#", line)[0].split():
            yield number, words
