"""/api/embed, and the older /api/embeddings."""

import asyncio
import time
from typing import Annotated, ClassVar, cast

import msgspec
from aiohttp import web
from msgspec import Meta, Raw, Struct

from draftmesh.services.gateway.api.body import find_model, hold_model, read_fields
from draftmesh.services.gateway.api.fields import Count, PrioritizedRequest
from draftmesh.services.gateway.api.ollama.answers import nanoseconds
from draftmesh.services.gateway.api.ollama.keep_alive import KeepAlive, seconds_of, unload
from draftmesh.services.gateway.api.ollama.options import OllamaOptions
from draftmesh.services.gateway.api.ollama.truncation import may_truncate
from draftmesh.services.gateway.api.state import CLIENT, model_of, tenant_of
from draftmesh.services.gateway.embed import Embedded, Values
from draftmesh.services.gateway.generation.embedding import Embedding
from draftmesh.shared.responses import json_response
from draftmesh.shared.traffic import TALLY

_INLINE_VALUES = 1 << 14

routes = web.RouteTableDef()


class _VectorRequest(PrioritizedRequest, frozen=True, kw_only=True):
    task: ClassVar = "embed"
    any_content_type: ClassVar = True
    refused: ClassVar = {
        "input": ("`prompt`, or /api/embed",),
        "prompt": ("`input`",),
        "truncate": ("/api/embed", False),
        "truncate_prompt_tokens": ("`options.num_ctx` and `truncate`",),
        "dimensions": ("/api/embed",),
        "encoding_format": ("/v1/embeddings", "float"),
        **dict.fromkeys(["normalize", "prompt_name", "input_type", "add_special_tokens"], ("/v1/embeddings",)),
    }

    options: Annotated[OllamaOptions, Meta(description="Only num_ctx matters: it limits each input's tokens.")] = (
        OllamaOptions()
    )
    keep_alive: KeepAlive = None

    @property
    def keep_alive_s(self) -> float | None:
        return seconds_of(self.keep_alive)


class OllamaEmbedRequest(_VectorRequest, frozen=True, kw_only=True):
    """Returns vectors of length 1. Without an input, it loads the model."""

    input: str | list[str] = ""
    truncate: Annotated[bool | None, Meta(description="Cut an input that is too long, instead of refusing it.")] = None
    dimensions: Annotated[Count, Meta(description="Keep this many leading values, before normalizing.")] = 0


class OllamaEmbeddingsRequest(_VectorRequest, frozen=True, kw_only=True):
    """Returns one vector, normalized only if the model's files say so. Too long a prompt is refused."""

    prompt: str = ""


class OllamaVectors(Struct, kw_only=True, omit_defaults=True):
    """`truncated` says that an input was cut. Durations are in nanoseconds."""

    model: str
    embeddings: list[list[float]]
    truncated: bool = False
    total_duration: int | None = None
    load_duration: int | None = None
    prompt_eval_count: int | None = None


class OllamaVector(Struct):
    embedding: list[float]


@routes.post("/api/embed")
async def embed_texts(request: web.Request) -> web.Response:
    arrived_s = time.monotonic()
    body = await read_fields(request, OllamaEmbedRequest)
    await _load(request, body, is_empty=not body.input)
    loaded_s, name = time.monotonic(), body.model or model_of(request).name
    if not body.input:
        return json_response(OllamaVectors(model=name, embeddings=[]))
    embedding = Embedding(
        inputs=[body.input] if isinstance(body.input, str) else body.input,
        tenant=tenant_of(request),
        priority=body.served_priority,
        truncate=may_truncate(request, body.truncate),
        max_tokens=_token_limit(request, body),
        dimensions=body.dimensions or None,
        normalize=True,
    )
    result = await _embed(request, embedding, arrived_s)
    vectors = result.values
    return json_response(
        OllamaVectors(
            model=name,
            embeddings=_rows(vectors) if vectors.size < _INLINE_VALUES else await asyncio.to_thread(_rows, vectors),
            truncated=result.truncated,
            total_duration=nanoseconds(time.monotonic() - arrived_s),
            load_duration=nanoseconds(loaded_s - arrived_s),
            prompt_eval_count=result.tally.prompt_tokens,
        )
    )


@routes.post("/api/embeddings")
async def embed_text(request: web.Request) -> web.Response:
    arrived_s = time.monotonic()
    body = await read_fields(request, OllamaEmbeddingsRequest)
    await _load(request, body, is_empty=not body.prompt)
    if not body.prompt:
        return json_response(OllamaVector([]))
    limit = _token_limit(request, body)
    embedding = Embedding(
        inputs=[body.prompt], tenant=tenant_of(request), priority=body.served_priority, max_tokens=limit, param="prompt"
    )
    return json_response(OllamaVector((await _embed(request, embedding, arrived_s)).values[0].tolist()))


async def _load(request: web.Request, body: _VectorRequest, *, is_empty: bool) -> None:
    """A request that has no input and a `keep_alive` of 0 only unloads the model."""
    await find_model(request, body.model, body.task)
    if is_empty and body.keep_alive_s == 0:
        await unload(request)
    else:
        await hold_model(request, body.keep_alive_s)


def _token_limit(request: web.Request, body: _VectorRequest) -> int | None:
    """As in Ollama, num_ctx can only lower the model's limit."""
    asked, model = body.options.context_tokens, model_of(request)
    return asked and min(asked, model.embedder.spec.max_length, model.pool.max_model_len())


async def _embed(request: web.Request, embedding: Embedding, arrived_s: float) -> Embedded:
    result = await model_of(request).embedder.embed(embedding, request.app[CLIENT], arrived_s)
    request[TALLY] = result.tally
    return result


def _rows(vectors: Values) -> list[list[float]]:
    """Encodes the vectors one by one, so that a thread that does so lets the event loop run in between."""
    return cast("list[list[float]]", [Raw(msgspec.json.encode(vector.tolist())) for vector in vectors])
