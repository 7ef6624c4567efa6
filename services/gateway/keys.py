"""API keys: reading them, following their file, and finding whose one is.

No message here shows a line of the file, which may hold a key.
"""

import asyncio
import hmac
import io
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path

import structlog

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.settings import ApiSettings
from draftmesh.shared.store.base import OPERATOR
from draftmesh.shared.store.files import os_errors
from draftmesh.shared.tasks import repeating

_TENANT = re.compile(r"[A-Za-z0-9._@-]{1,64}")
_TENANT_RULE = "1 to 64 letters, digits or ._@-"
_KEY = re.compile(r"[A-Za-z0-9._~+/=-]{16,512}")
_KEY_RULE = "16 to 512 letters, digits or ._~+/=-"

_POLL_S = 0.5
_SAVING_S = 2.5
"""How long an editor or a script may leave the file empty, missing or changing before that counts."""

_Reading = dict[str, str] | str
"""Each key's tenant, or else why the file cannot be used."""

log = structlog.get_logger()


class Keys:
    """Keys are looked up by a fixed-size hash under a random secret, so timing says nothing of how near a guess was."""

    def __init__(self, admin_key: str | None, file: "KeyFile | None") -> None:
        self._secret = secrets.token_bytes(32)
        self._admin = {admin_key: OPERATOR} if admin_key else {}
        self._file = file
        self._use(file.tenants if file else {})

    def tenant(self, key: str) -> str | None:
        """Returns the key's tenant: `OPERATOR` for the admin key, and None for an unknown key."""
        return self._tenants.get(self._digest(key))

    @asynccontextmanager
    async def following(self, on_change: Callable[[], None]) -> AsyncIterator[None]:
        """Keeps the keys up to date with their file during the block."""
        if (file := self._file) and not file.tenants:
            log.warning("the key file has no keys, so every tenant is refused", path=str(file.path))
        if not (file and file.can_change):
            yield
            return

        async def poll() -> None:
            if await asyncio.get_running_loop().run_in_executor(thread, file.poll, time.monotonic()):
                self._use(file.tenants)
                on_change()

        # In the shared pool, a tenant's long prompts would queue ahead of the poll that revokes its key.
        with ThreadPoolExecutor(1, "keys") as thread:
            async with repeating("following the key file", poll, _POLL_S):
                yield

    def _use(self, tenants: Mapping[str, str]) -> None:
        self._tenants = {self._digest(key): tenant for key, tenant in {**tenants, **self._admin}.items()}

    def _digest(self, key: str) -> bytes:
        return hmac.digest(self._secret, key.encode(errors="surrogatepass"), "sha256")


class KeyFile:
    """The file is read whole at each poll, since its size, time and inode can all stay the same through a change.

    A file that was deleted has no keys. One that cannot be read or parsed changes nothing, because that says nothing of
    who should lose access, and running out of file descriptors must not lock everybody out.
    """

    def __init__(self, path: Path, admin_key: str | None) -> None:
        self.path, self._admin_key = path, admin_key
        with os_errors(f"read the API keys in {path}"):
            self._content = path.read_bytes()
        self.can_change = path.is_file()
        """False for a pipe, which is empty once it has been read."""
        self.tenants = self._parse(self._content)
        """The tenant of each key that is in force."""
        self._parsed: _Reading = self.tenants
        self._previous: _Reading = self.tenants
        self._settled: _Reading = self.tenants
        self._settled_s: float | None = None
        self._changed_s = 0.0

    def poll(self, now_s: float) -> bool:
        """Returns whether `tenants` changed. A change counts once two polls agree, so that half a file never does."""
        previous, self._previous = self._previous, (reading := self._read())
        if reading != previous:
            self._changed_s = now_s
        if self._settled_s is None or reading == self._settled:
            self._settled_s = now_s
        if reading:
            is_saved = reading == previous or now_s - self._settled_s > _SAVING_S
        else:
            is_saved = now_s - self._changed_s >= _SAVING_S
        if reading == self._settled or not is_saved:
            return False
        self._settled, self._settled_s = reading, now_s
        if isinstance(reading, str):
            log.warning("the key file is not usable, so the keys stay as they were", cause=reading)
            return False
        before, self.tenants = self.tenants.items(), reading
        counts = {"added": len(reading.items() - before), "revoked": len(before - reading.items())}
        if reading:
            log.info("keys reloaded", keys=len(reading), **counts)
        else:
            log.warning("the key file is empty or gone, so every tenant is refused", path=str(self.path), **counts)
        return any(counts.values())

    def _read(self) -> _Reading:
        try:
            if self.path.exists() and not self.path.is_file():  # Opening a pipe would block.
                return f"{self.path} is no longer a regular file."
            content = self.path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            content = b""
        except OSError as error:
            return f"Cannot read the API keys in {self.path}: {str(error.strerror).lower()}."
        if content != self._content:
            self._content = content
            try:
                self._parsed = self._parse(content)
            except DraftmeshError as error:
                self._parsed = str(error)
        return self._parsed

    def _parse(self, content: bytes) -> dict[str, str]:
        tenants: dict[str, str] = {}
        first_lines: dict[str, int] = {}
        for number, words in self._entries(content):
            where = f"Line {number} of {self.path}"
            if len(words) != 2:
                raise DraftmeshError(f"{where} must hold two words: a tenant's name, then its key.")
            tenant, key = words
            if not _TENANT.fullmatch(tenant):
                raise DraftmeshError(f"{where} must start with a tenant's name of {_TENANT_RULE}.")
            if not _KEY.fullmatch(key):
                raise DraftmeshError(f"{where} must end with a key of {_KEY_RULE}, without quotes.")
            if first_lines.setdefault(key, number) != number:
                raise DraftmeshError(f"{where} repeats the key of line {first_lines[key]}.")
            if key == self._admin_key:
                raise DraftmeshError(f"{where} has the admin key; give the admin a key of its own.")
            tenants[key] = tenant
        return tenants

    def _entries(self, content: bytes) -> Iterator[tuple[int, list[str]]]:
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise DraftmeshError(f"{self.path} is not UTF-8 text; save it as UTF-8.") from None
        for number, line in enumerate(io.StringIO(text, newline=None), 1):
            if words := re.split(r"(?:^|\s)#", line)[0].split():
                yield number, words


def load_keys(settings: ApiSettings) -> Keys | None:
    """Returns None if the settings ask for no keys. An empty file is accepted, since it is how all keys are revoked."""
    if not settings.has_keys:
        return None
    admin_key, path = settings.admin_key, settings.api_keys_file
    # A secret that was made from a file ends in a line break.
    if admin_key is not None and not _KEY.fullmatch(admin_key := admin_key.strip()):
        raise DraftmeshError(f"The admin key must be {_KEY_RULE}; `openssl rand -hex 24` makes one.")
    return Keys(admin_key, None if path is None else KeyFile(Path(path).expanduser(), admin_key))
