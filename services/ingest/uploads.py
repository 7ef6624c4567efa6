"""Both ends of `PUT /v1/corpora/{name}`: sending files as one body, and spooling a body to disk."""

import asyncio
import tempfile
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

import msgspec
from aiohttp import ClientError, ClientSession, ClientTimeout, InvalidURL, NonHttpUrlClientError, web

from draftmesh.services.ingest.publishing import CorpusInfo
from draftmesh.services.ingest.reading import Format, Progress, Source, read_documents
from draftmesh.shared.errors import DraftmeshError, error_from_response
from draftmesh.shared.store import CorpusKey
from draftmesh.shared.store.files import os_errors

BODY_STALL_S = 60.0
_JSON_LINES = "application/x-ndjson"
_FORMATS: dict[str, Format] = {
    "application/json": "document_list",
    _JSON_LINES: "json_lines",
    "application/ndjson": "json_lines",
    "application/jsonl": "json_lines",
    "application/jsonlines": "json_lines",
    "application/x-jsonlines": "json_lines",
    "text/plain": "text",
    "text/markdown": "text",
}


async def receive(request: web.Request, path: Path, max_bytes: int) -> Source:
    kind = _body_format(request)
    too_large = DraftmeshError(
        f"The upload is over {max_bytes:,} bytes; split it or raise --max-upload-bytes.", status=413
    )
    if (request.content_length or 0) > max_bytes:
        raise too_large
    size = 0
    with os_errors(f"write to {path.parent}"), path.open("wb") as file:
        while block := await _next_block(request):
            size += len(block)
            if size > max_bytes:
                raise too_large
            await asyncio.to_thread(file.write, block)
    return Source(str(path), kind, "The upload", size)


def _body_format(request: web.Request) -> Format:
    if request.content_type not in _FORMATS:
        problem = f"Set Content-Type to application/json, {_JSON_LINES} or text/plain, not {request.content_type}."
    elif (request.charset or "utf-8").lower() not in ("utf-8", "utf8", "us-ascii"):
        problem = f"Send the corpus as UTF-8, not {request.charset!r}."
    elif (encoding := request.headers.get("Content-Encoding", "identity")).lower() != "identity":
        problem = f"Send the corpus uncompressed, not with Content-Encoding {encoding!r}."
    else:
        return _FORMATS[request.content_type]
    raise DraftmeshError(problem, status=415)


async def _next_block(request: web.Request) -> bytes:
    try:
        async with asyncio.timeout(BODY_STALL_S):
            return await request.content.readany()
    except TimeoutError:
        raise DraftmeshError(f"The upload stalled for {BODY_STALL_S:g} s; send it again.", status=408) from None
    except (ConnectionError, web.RequestPayloadError):
        raise DraftmeshError("The upload was cut short; send it again.") from None


def send(sources: list[Source], key: CorpusKey, url: str, progress: Progress) -> CorpusInfo:
    """Reads every file before it sends a byte, so a bad record is named by its own file and nothing is published."""
    with os_errors("write a temporary file"), tempfile.TemporaryFile() as body:
        for document in read_documents(sources, progress):
            body.write(b'"')
            body.writelines(msgspec.json.encode(block)[1:-1] for block in document)
            body.write(b'"\n')
        body.seek(0)
        return asyncio.run(_put(body, key, url))


async def _put(body: BinaryIO, key: CorpusKey, url: str) -> CorpusInfo:
    target = f"{url.rstrip('/').removesuffix('/v1')}/v1/corpora/{quote(key.name, safe='')}"
    query, headers = {"model": key.model_name}, {"Content-Type": _JSON_LINES}
    try:
        async with (
            ClientSession(timeout=ClientTimeout(total=None, sock_connect=10)) as client,
            client.put(target, params=query, data=body, headers=headers) as response,
        ):
            answer = await response.read()
    except (InvalidURL, NonHttpUrlClientError):
        raise DraftmeshError(f"Invalid value {url!r} for --url: write it as http://host:8000.") from None
    except ClientError as error:
        raise DraftmeshError(f"The upload to {url} failed: {str(error).rstrip('.')}.", status=503) from None
    if response.status != 200:
        raise error_from_response(response.status, answer)
    try:
        return msgspec.json.decode(answer, type=CorpusInfo)
    except msgspec.DecodeError:
        raise DraftmeshError(f"{url} did not answer as draftmesh does; check --url.") from None
