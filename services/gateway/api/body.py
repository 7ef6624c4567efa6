"""From the bytes of a request to its checked fields."""

import gzip
import re
import zlib
from io import BytesIO
from typing import TypeVar

import msgspec
from aiohttp import web
from msgspec import Raw

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.fields import MAX_PROCESSOR_BYTES, ModelRequest
from draftmesh.services.gateway.api.foreign_fields import translate
from draftmesh.services.gateway.api.state import MODEL, MODELS

Request = TypeVar("Request", bound=ModelRequest)

MAX_BODY_BYTES = 32 << 20
MAX_BYTES_BESIDE_FILES = 4 << 20
"""The limit on a body without its files.

Decoded JSON can take a hundred times its size, but a file in base64 does not.
"""
_FILE_DATA = re.compile(rb'"(?:data|file_data|url|image_url|audio_url|result)"\s*:\s*"[^"]{256,}+')
# The first two alternatives step over an escaped backslash and a whole pair.
_LONE_SURROGATE = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)


async def read_request(request: web.Request, kind: type[Request]) -> Request:
    """Also finds the model that the body names, which `model_of` then returns."""
    data = await _read_body(request)
    _check_size(data)
    body = parse_request(data, kind)
    request[MODEL] = request.app[MODELS].find(body.model)
    return body


def _check_size(body: bytes) -> None:
    """An agent sends all the files of its history with each turn, so those may take more room than the rest."""
    excess_bytes = len(body) - MAX_BYTES_BESIDE_FILES
    if excess_bytes > 0 and excess_bytes > sum(match.end() - match.start() for match in _FILE_DATA.finditer(body)):
        raise DraftmeshError(f"The body has more than {MAX_BYTES_BESIDE_FILES} bytes beside its files.", status=413)


async def _read_body(request: web.Request) -> bytes:
    # A web page can post other types to a local server without asking it first.
    if request.content_type != "application/json":
        raise DraftmeshError("Send the body with the header `Content-Type: application/json`.")
    encoding = request.headers.get("Content-Encoding", "identity").lower()
    if encoding == "identity":
        return await request.read()
    if encoding not in ("gzip", "x-gzip"):
        raise DraftmeshError(f"Send the body uncompressed or as gzip, not as {encoding!r:.40}.", status=415)
    try:
        body = gzip.GzipFile(fileobj=BytesIO(await request.read())).read(MAX_BODY_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise DraftmeshError("The body is not valid gzip data, or is cut short.") from None
    if len(body) > MAX_BODY_BYTES:
        raise DraftmeshError(f"The body inflates to more than {MAX_BODY_BYTES} bytes.", status=413)
    return body


def parse_request(body: bytes, kind: type[Request]) -> Request:
    if b"\\ud" in body or b"\\uD" in body:  # JavaScript leaves half a character wherever it cuts a string.
        body = _LONE_SURROGATE.sub(lambda match: rb"\ufffd" if match[1] else match[0], body)
    try:
        fields = msgspec.json.decode(body, type=dict[str, Raw])
        fields = {name: value for name, value in fields.items() if value != Raw(b"null")}
        translate(fields, kind.__struct_fields__, kind.refused)
        if len(fields.get("logits_processors", b"")) > MAX_PROCESSOR_BYTES:
            message = f"`logits_processors` may take at most {MAX_PROCESSOR_BYTES} bytes."
            raise DraftmeshError(message, param="logits_processors")
        return msgspec.json.decode(msgspec.json.encode(fields), type=kind)
    except msgspec.ValidationError as error:
        field = re.search(r"(?:`\$\.|required field `)(\w+)[^`]*`$", str(error))
        raise DraftmeshError(f"Invalid request: {error}.", param=field[1] if field else None) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DraftmeshError(f"The body is not valid JSON: {error}.") from None
