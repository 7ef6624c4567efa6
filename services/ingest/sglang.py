"""SGLang's routes for external corpora, with its bodies and replies."""

import codecs
import uuid
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.corpora import CORPORA
from draftmesh.services.ingest.sources import Source
from draftmesh.shared.responses import error_response, json_response

Fields = dict[str, object]
Route = Callable[[web.Request], Awaitable[Fields]]

routes = web.RouteTableDef()


class _Body(msgspec.Struct):
    """The small fields of SGLang's request body. Its `documents` are parsed later, by the build."""

    corpus_id: str | None = None
    file_path: str | None = None


def _sglang_reply(**on_failure: object) -> Callable[[Route], Handler]:
    """Wraps a route so that it replies in SGLang's format, with the fields `on_failure` added to an error.

    SGLang answers every client error with 400. Only 429 and 5xx keep their status, so that clients still retry.
    """

    def decorate(route: Route) -> Handler:
        async def handler(request: web.Request) -> web.Response:
            try:
                if request.method == "POST" and request.content_type != "application/json":
                    raise DraftmeshError("Send the body with the header `Content-Type: application/json`.")
                return json_response({"success": True, "message": "", **await route(request)})
            except DraftmeshError as error:
                response = error_response(error)
                if error.status < 500 and error.status != 429:
                    response.set_status(400)
                response.body = msgspec.json.encode({"success": False, "message": str(error), **on_failure})
                return response

        return handler

    return decorate


@routes.post("/add_external_corpus")
@_sglang_reply(corpus_id="", loaded_token_count=0)
async def add(request: web.Request) -> Fields:
    corpus = await request.app[CORPORA].upload(request, _name_in, "create")
    message = f"The corpus {corpus.id!r} has {corpus.tokens} tokens."
    return {"corpus_id": corpus.id, "message": message, "loaded_token_count": corpus.tokens}


@routes.post("/remove_external_corpus")
@_sglang_reply()
async def remove(request: web.Request) -> Fields:
    corpora, name = request.app[CORPORA], _parse(await request.read()).corpus_id
    if not name:
        raise DraftmeshError("Name the corpus in `corpus_id`.")
    try:
        await corpora.delete(await corpora.key(request, name))
    except DraftmeshError as error:
        if error.code != "corpus_not_found":
            raise
    return {"message": f"The corpus {name!r} has been removed."}


@routes.get("/list_external_corpora")
@_sglang_reply(corpus_token_counts={})
async def list_corpora(request: web.Request) -> Fields:
    return {"corpus_token_counts": {c.id: c.tokens for c in await request.app[CORPORA].readable(request)}}


def _name_in(upload: Source) -> str:
    body = _parse(Path(upload.path).read_bytes())
    if body.file_path is not None:
        raise DraftmeshError("This server reads no `file_path`; send `documents`, or use `draftmesh ingest`.")
    return body.corpus_id or uuid.uuid4().hex


def _parse(body: bytes) -> _Body:
    try:
        return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=_Body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DraftmeshError(f"Malformed request: {error}.") from None
