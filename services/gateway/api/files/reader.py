"""Reading the text of the files that requests carry."""

import asyncio
import hashlib
import sys
from asyncio.subprocess import DEVNULL, PIPE
from base64 import b64decode
from collections import defaultdict

import structlog
from cachetools import LRUCache

from draftmesh.services.gateway.api.files import pdf_child
from draftmesh.services.gateway.api.files.attachments import IMAGE, EncodedFile, TextFile, Unreadable, named_file

MAX_FILE_CHARS = 2 << 20
MAX_PDF_CPU_S = 20
_MAX_CHILDREN = 4
_CACHE_BYTES = 64 << 20
_ENTRY_BYTES = 512  # What a cache entry takes beside its text.
_INLINE_CHARS = 64 << 10  # Hashing less than this is quicker than handing it to a thread.

log = structlog.get_logger()

Reading = TextFile | Unreadable


class _TenantFiles:
    """Each tenant has its own cache, because a hit would show in the latency that another tenant sent the file."""

    def __init__(self) -> None:
        self.readings: LRUCache[tuple[str | None, bytes], Reading] = LRUCache(_CACHE_BYTES, _size_bytes)
        self.lock = asyncio.Lock()
        """A tenant has one file read at a time, so it cannot hold all the child processes."""


class FileReader:
    """Agents send every file again with each turn. So the outcome of reading one is cached, even if it is a failure."""

    def __init__(self) -> None:
        self._tenants = defaultdict[str, _TenantFiles](_TenantFiles)
        self._children = asyncio.Semaphore(_MAX_CHILDREN)

    async def read(self, file: EncodedFile, tenant: str, cache_salt: str | None) -> Reading:
        """A text that is longer than `MAX_FILE_CHARS` is cut to one character more than that."""
        own = self._tenants[tenant]
        key = cache_salt, _digest(file) if len(file.base64) < _INLINE_CHARS else await asyncio.to_thread(_digest, file)
        if known := own.readings.get(key):
            return known
        async with own.lock:
            reading = own.readings[key] = own.readings.get(key) or await self._read(file)
        return reading

    async def _read(self, file: EncodedFile) -> Reading:
        if file.media_type.startswith("image/"):
            return IMAGE
        try:
            data = await asyncio.to_thread(b64decode, file.base64)
        except ValueError:
            return Unreadable(named_file(file.name), "its data is not valid base64")
        if file.media_type == "application/pdf" or data.startswith(b"%PDF-"):
            async with self._children:
                return await _read_pdf(file.name, data)
        try:
            return TextFile(file.name, data.decode("utf-8-sig")[: MAX_FILE_CHARS + 1])
        except UnicodeDecodeError:
            return Unreadable(named_file(file.name), "it is neither a PDF nor UTF-8 text")


async def _read_pdf(name: str, data: bytes) -> Reading:
    """Cancelling this ends the child."""
    arguments = "-P", "-m", pdf_child.__name__, str(MAX_PDF_CPU_S), str(MAX_FILE_CHARS + 1)
    # The child's messages could quote the file, so they stay out of the log.
    child = await asyncio.create_subprocess_exec(sys.executable, *arguments, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
    try:
        text, _ = await child.communicate(data)
    finally:
        if child.returncode is None:
            child.kill()
            await child.wait()
    if child.returncode == pdf_child.DAMAGED_STATUS:
        return Unreadable(named_file(name), "the PDF is damaged or has a password")
    if child.returncode:
        log.warning("reading a PDF failed", status=child.returncode, bytes=len(data))
        return Unreadable(named_file(name), "the PDF is damaged, or takes too much time or memory to read")
    if not text:
        return Unreadable(named_file(name), "the PDF has no text, and this model cannot read scanned pages")
    return TextFile(name, text.decode())


def _digest(file: EncodedFile) -> bytes:
    digest = hashlib.sha256(ascii((file.name, file.media_type)).encode())
    digest.update(file.base64.encode())
    return digest.digest()


def _size_bytes(reading: Reading) -> int:
    return _ENTRY_BYTES + sum(map(sys.getsizeof, reading))
