"""Both ends of an upload: sending files as one body, and spooling a body to disk."""

import asyncio
import gzip
import tempfile
import zlib
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec
from aiohttp import web

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.client import call
from draftmesh.services.ingest.documents import read_documents
from draftmesh.services.ingest.file_types import TYPES_TAKEN
from draftmesh.services.ingest.sources import FORMATS, UNKNOWN_SIZE, Format, Progress, Source, Warn, is_encoding
from draftmesh.shared.corpus_api import JSON_LINES, UPLOAD_FORMATS, CorpusInfo, Sharing
from draftmesh.shared.store.base import CorpusKey
from draftmesh.shared.store.files import os_errors

_INFLATE_BYTES = 1 << 20


async def receive(request: web.Request, path: Path, max_bytes: int) -> Source:
    """Saves the request's body to `path`. `max_bytes` limits a gzip body both before and after decompression."""
    kind = _body_format(request)
    size = await save(request, path, max_bytes)
    if _content_encoding(request) != "identity":
        with os_errors(f"write to {path.parent}"):
            size = await _inflate(path, max_bytes)
    most_text = size if kind in ("text", "json_lines", "csv", "tsv", "html") else UNKNOWN_SIZE
    field, encoding = request.query.get("field") or None, request.charset or None
    return Source(str(path), kind, "The upload", most_text, field, encoding, is_upload=True)


async def save(request: web.Request, path: Path, max_bytes: int) -> int:
    """Writes the request's body to `path` as it is, and returns its size."""
    check_length(request, max_bytes)
    with os_errors(f"write to {path.parent}"):
        return await _spool(lambda: _next_block(request), path, max_bytes)


def check_length(request: web.Request, max_bytes: int) -> None:
    if (request.content_length or 0) > max_bytes:
        raise _too_large(max_bytes)


async def _spool(next_block: Callable[[], Awaitable[bytes]], path: Path, max_bytes: int) -> int:
    size = 0
    with path.open("wb") as file:
        while block := await next_block():
            size += len(block)
            if size > max_bytes:
                raise _too_large(max_bytes)
            await asyncio.to_thread(file.write, block)
    return size


async def _inflate(path: Path, max_bytes: int) -> int:
    """Replaces the gzip file at `path` with its content, and returns the new size.

    Unlike a bare zlib object, the gzip module reads every member and verifies each one's trailer.
    """
    try:
        with gzip.open(path) as file:
            await asyncio.to_thread(path.unlink)
            return await _spool(lambda: asyncio.to_thread(file.read, _INFLATE_BYTES), path, max_bytes)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise DraftmeshError(
            "The upload is not valid gzip data, or is cut short; compress it and send it again."
        ) from None


def _too_large(max_bytes: int) -> DraftmeshError:
    return DraftmeshError(f"The upload is over {max_bytes:,} bytes; split it or raise --max-upload-bytes.", status=413)


def _body_format(request: web.Request) -> Format:
    if request.content_type not in UPLOAD_FORMATS:
        common = f"text/plain, application/json, {JSON_LINES}, text/csv, text/html or application/pdf"
        problem = f"Set Content-Type to the file's type, such as {common}, not {request.content_type}."
        problem += f" A corpus takes {TYPES_TAKEN}."
    elif not is_encoding(request.charset or "utf-8"):
        problem = f"The charset {request.charset!r} is unknown; send the corpus as UTF-8."
    elif (encoding := _content_encoding(request)) not in ("identity", "gzip", "x-gzip"):
        problem = f"Send the corpus uncompressed or as gzip, not with Content-Encoding {encoding!r}."
    else:
        return FORMATS[UPLOAD_FORMATS[request.content_type]]
    raise DraftmeshError(problem, status=415)


def _content_encoding(request: web.Request) -> str:
    return request.headers.get("Content-Encoding", "identity").lower()


async def _next_block(request: web.Request) -> bytes:
    try:
        return await request.content.readany()
    except (ConnectionError, web.RequestPayloadError):
        raise DraftmeshError("The upload was cut short; send it again.") from None


def send(
    sources: list[Source],
    key: CorpusKey,
    url: str,
    progress: Progress,
    warn: Warn,
    *,
    append: bool = False,
    shared: Sharing = None,
    api_key: str | None = None,
) -> CorpusInfo:
    """Uploads the sources' documents to a server as JSON Lines.

    Every file is read before anything is sent, so that an error names the bad record's own file and nothing is
    published.
    """
    if key.tenant:
        raise DraftmeshError("A server decides whose corpus an upload is; name a tenant only without --url.")
    method, *path = ("POST", key.name, "append") if append else ("PUT", key.name)
    with os_errors("write a temporary file"), tempfile.TemporaryFile() as body:
        for document in read_documents(sources, progress, warn):
            body.write(b'"')
            body.writelines(msgspec.json.encode(block)[1:-1] for block in document)
            body.write(b'"\n')
        body.seek(0)
        return asyncio.run(
            call(
                method,
                url,
                *path,
                model_name=key.model_name,
                api_key=api_key,
                answer=CorpusInfo,
                body=body,
                shared=shared,
            )
        )
