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
from draftmesh.services.gateway.api.browsers import is_trusted_origin
from draftmesh.services.gateway.api.fields import MAX_PROCESSOR_BYTES, ModelRequest, PrioritizedRequest
from draftmesh.services.gateway.api.foreign_fields import translate
from draftmesh.services.gateway.api.sse import EventStream, StreamFormat
from draftmesh.services.gateway.api.state import HELD, MODEL, MODELS, model_of, tenant_of
from draftmesh.services.gateway.api.validation import invalid_request
from draftmesh.services.gateway.served_model import ServedModel
from draftmesh.shared.model_task import Task
from draftmesh.shared.store.base import OPERATOR
from draftmesh.shared.traffic import ERROR_EVENT, MODEL_NAME, note_priority

Request = TypeVar("Request", bound=ModelRequest)

MAX_BODY_BYTES = 32 << 20
MAX_BYTES_BESIDE_FILES = 4 << 20
"""The limit on a body without its files.

Decoded JSON can take a hundred times its size, but a file in base64 does not.
"""
_FILE_DATA = re.compile(
    rb'"(?:data|file_data|url|image_url|audio_url|result)"\s*:\s*"[^"]{256,}+'
    rb'|"images"\s*:\s*\[(?:\s*+"[^"]{256,}+",?)++'
)
# The first two alternatives step over an escaped backslash and a whole pair.
_LONE_SURROGATE = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)


async def read_request(request: web.Request, kind: type[Request], stream: StreamFormat | None = None) -> Request:
    """Also finds the model that the body names, which `model_of` then returns, and holds it loaded for the handler.

    If the body asks for a stream, that is kept alive in the format `stream` while the model loads.
    """
    body = await read_fields(request, kind)
    await find_model(request, body.model, kind.task)
    await hold_model(request, body.keep_alive_s, stream if getattr(body, "stream", False) else None)
    return body


async def read_fields(request: web.Request, kind: type[Request]) -> Request:
    # A web page can post other types to a local server without asking it first.
    if request.content_type != "application/json" and not (kind.any_content_type and is_trusted_origin(request)):
        raise DraftmeshError("Send the body with the header `Content-Type: application/json`.")
    data = await _read_body(request)
    _check_size(data)
    body = parse_request(data, kind)
    if isinstance(body, PrioritizedRequest):
        note_priority(request, body.served_priority)
    return body


async def find_model(request: web.Request, name: str | None, task: Task | None = None) -> ServedModel:
    """Makes a model the request's, without loading it."""
    models = request.app[MODELS]
    if not (models.get(name) if name else list(models)):
        await models.refresh()
    request[MODEL] = model = models.find(name, task)
    request[MODEL_NAME] = model.name
    return model


async def hold_model(
    request: web.Request, keep_alive_s: float | None = None, stream: StreamFormat | None = None
) -> None:
    """Loads the request's model, and keeps it loaded until the handler ends. Only the operator's keep-alive counts."""
    model = model_of(request)
    using = request.app[MODELS].using(model, keep_alive_s if tenant_of(request) == OPERATOR else None)
    if stream is None or model is request.app[MODELS].default:
        await request[HELD].enter_async_context(using)
        return
    request[ERROR_EVENT] = stream.error
    async with EventStream(request, stream.content_type).kept_alive(stream.ping):
        await request[HELD].enter_async_context(using)


def _check_size(body: bytes) -> None:
    """An agent sends all the files of its history with each turn, so those may take more room than the rest."""
    excess_bytes = len(body) - MAX_BYTES_BESIDE_FILES
    if excess_bytes > 0 and excess_bytes > sum(match.end() - match.start() for match in _FILE_DATA.finditer(body)):
        raise DraftmeshError(f"The body has more than {MAX_BYTES_BESIDE_FILES} bytes beside its files.", status=413)


async def _read_body(request: web.Request) -> bytes:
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
        raise invalid_request(error) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DraftmeshError(f"The body is not valid JSON: {error}.") from None
