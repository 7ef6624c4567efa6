"""/openapi.json. The schemas come from the structs that read the requests and write the answers."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from draftmesh.services.gateway.api import embeddings, rerank, tokenize
from draftmesh.services.gateway.api.answers import ChatCompletion, ChatCompletionChunk, Completion
from draftmesh.services.gateway.api.anthropic.request import CountTokensRequest, MessagesRequest
from draftmesh.services.gateway.api.anthropic.routes import AnthropicMessage, TokenCount
from draftmesh.services.gateway.api.auth import ADMIN_PATHS, OPEN_PATHS, PAGE_PATHS
from draftmesh.services.gateway.api.fields import ModelRequest
from draftmesh.services.gateway.api.infill import Filling, InfillRequest
from draftmesh.services.gateway.api.models import ModelCard, ModelList
from draftmesh.services.gateway.api.ollama import embeddings as ollama_embeddings
from draftmesh.services.gateway.api.ollama import models as ollama_models
from draftmesh.services.gateway.api.ollama.answers import OllamaChatLine, OllamaError, OllamaGenerateLine
from draftmesh.services.gateway.api.ollama.generating import NDJSON
from draftmesh.services.gateway.api.ollama.requests import OllamaChatRequest, OllamaGenerateRequest
from draftmesh.services.gateway.api.requests import ChatRequest, CompletionRequest
from draftmesh.services.gateway.api.responses.request import ResponsesRequest
from draftmesh.services.gateway.api.responses.routes import Response
from draftmesh.shared import corpus_api, head_api
from draftmesh.shared.error_body import ErrorEnvelope
from draftmesh.shared.service import Status
from draftmesh.shared.tally import Stats

Json = dict[str, Any]
Content = Mapping[str, object]
"""For each media type, the Python type of the body."""


@dataclass(frozen=True)
class _Operation:
    summary: str
    answer: Content
    body: Content = field(default_factory=dict)
    error: object = ErrorEnvelope


def _json(kind: object) -> Content:
    return {"application/json": kind}


def _streamed(whole: object, chunk: object) -> Content:
    return {"application/json": whole, "text/event-stream": chunk}


_UPLOAD = dict.fromkeys(corpus_api.UPLOAD_FORMATS, str) | {"application/json": corpus_api.Documents | list[Any]}
_CORPUS = _json(corpus_api.CorpusInfo)
_HEAD = _json(head_api.HeadInfo)
_HEAD_FILE = {head_api.HEAD_TYPE: Any}
_RERANK = _Operation(
    "Order documents by their relevance to a query", _json(rerank.Ranking), _json(rerank.RerankRequest)
)
_FLUSH = _Operation("Empty the prefix cache and the draft history", _json(Status))


def _sglang(summary: str, body: Content) -> _Operation:
    return _Operation(f"{summary}, as SGLang does", _json(corpus_api.SglangAnswer), body, error=Json)


def _ollama(summary: str, answer: object, body: object = None, *, streams: bool = False) -> _Operation:
    content = {**_json(answer), **({NDJSON: answer} if streams else {})}
    return _Operation(f"{summary}, as Ollama does", content, _json(body) if body else {}, error=OllamaError)


_OPERATIONS = {
    "POST /v1/chat/completions": _Operation(
        "Answer a conversation", _streamed(ChatCompletion, ChatCompletionChunk), _json(ChatRequest)
    ),
    "POST /v1/completions": _Operation("Continue text", _streamed(Completion, Completion), _json(CompletionRequest)),
    "POST /v1/responses": _Operation(
        "Answer a conversation of items", _streamed(Response, Json), _json(ResponsesRequest)
    ),
    "POST /v1/messages": _Operation(
        "Answer a conversation, as Anthropic does",
        _streamed(AnthropicMessage, Json),
        _json(MessagesRequest),
        error=Json,
    ),
    "POST /v1/messages/count_tokens": _Operation(
        "Count a conversation's tokens", _json(TokenCount), _json(CountTokensRequest), error=Json
    ),
    "POST /infill": _Operation(
        "Fill a gap in a file, as llama.cpp does", _streamed(Filling | list[Filling], Filling), _json(InfillRequest)
    ),
    "POST /v1/embeddings": _Operation(
        "Turn texts into vectors", _json(embeddings.VectorList), _json(embeddings.EmbeddingRequest)
    ),
    **{f"POST {path}": _RERANK for path in rerank.PATHS},
    "POST /api/chat": _ollama("Answer a conversation", OllamaChatLine, OllamaChatRequest, streams=True),
    "POST /api/generate": _ollama("Answer a prompt", OllamaGenerateLine, OllamaGenerateRequest, streams=True),
    "POST /api/embed": _ollama("Embed texts", ollama_embeddings.OllamaVectors, ollama_embeddings.OllamaEmbedRequest),
    "POST /api/embeddings": _ollama(
        "Embed one text", ollama_embeddings.OllamaVector, ollama_embeddings.OllamaEmbeddingsRequest
    ),
    "GET /api/tags": _ollama("List the offered models", ollama_models.OllamaModels),
    "GET /api/ps": _ollama("List the loaded models", ollama_models.OllamaLoadedModels),
    "POST /api/show": _ollama("Describe a model", ollama_models.OllamaModelInfo, ollama_models.OllamaShowRequest),
    "GET /api/version": _ollama("Name the release of Ollama's API", ollama_models.OllamaVersion),
    **{
        f"{method} {path}": _Operation(f"Always refused. {reason}", {}, error=OllamaError)
        for (method, path), reason in ollama_models.MANAGEMENT.items()
    },
    "GET /v1/models": _Operation("List the served models", _json(ModelList)),
    "GET /v1/models/{name}": _Operation("Describe a served model", _json(ModelCard)),
    "GET /v1/stats": _Operation("Show what drafts have earned since the start", _json(Stats)),
    "POST /tokenize": _Operation("Turn text into ids", _json(tokenize.Tokenized), _json(tokenize.TokenizeRequest)),
    "POST /detokenize": _Operation(
        "Turn ids into text", _json(tokenize.Detokenized), _json(tokenize.DetokenizeRequest)
    ),
    "GET /tokenizer_info": _Operation("Show the named tokens and the chat template", _json(tokenize.TokenizerInfo)),
    "GET /v1/corpora": _Operation("List the corpora that the caller drafts from", _json(corpus_api.CorpusList)),
    "GET /v1/corpora/{name}": _Operation("Describe a corpus", _CORPUS),
    "PUT /v1/corpora/{name}": _Operation("Create or replace a corpus", _CORPUS, _UPLOAD),
    "POST /v1/corpora/{name}/append": _Operation("Add documents to a corpus", _CORPUS, _UPLOAD),
    "PATCH /v1/corpora/{name}": _Operation(
        "Share a corpus with all tenants, or stop", _CORPUS, _json(corpus_api.CorpusChange)
    ),
    "DELETE /v1/corpora/{name}": _Operation("Delete a corpus", _json(corpus_api.Deletion)),
    "GET /v1/heads": _Operation("List the trained heads that the caller may draft from", _json(head_api.HeadList)),
    "PUT /v1/heads/own": _Operation("Create or replace the caller's head", _HEAD, _HEAD_FILE),
    "GET /v1/heads/own/content": _Operation("Download the caller's head", _HEAD_FILE),
    "PATCH /v1/heads/own": _Operation(
        "Share the operator's head with all tenants, or stop", _HEAD, _json(head_api.HeadChange)
    ),
    "DELETE /v1/heads/own": _Operation(
        "Delete the caller's head, and what was kept to train it", _json(head_api.HeadDeletion)
    ),
    "POST /add_external_corpus": _sglang("Create a corpus", _json(corpus_api.SglangUpload)),
    "POST /remove_external_corpus": _sglang("Delete a corpus", _json(corpus_api.SglangRemoval)),
    "GET /list_external_corpora": _sglang("List corpora", {}),
    "POST /flush_cache": _FLUSH,
    "POST /reset_prefix_cache": _FLUSH,
    "GET /health": _Operation("Tell whether the gateway can take requests", _json(Status)),
    "GET /metrics": _Operation("Show the Prometheus series", {"text/plain": str}),
    "GET /openapi.json": _Operation("Describe this API", _json(Json)),
    "GET /": _Operation("Redirect to the playground", {"text/html": str}),
    "GET /playground": _Operation("Show the playground", {"text/html": str}),
    "GET /playground/": _Operation("Redirect to the playground", {"text/html": str}),
    "GET /playground/{name}": _Operation("Fetch a file of the playground", {"*/*": str}),
}


def describing() -> Handler:
    async def describe(request: web.Request) -> web.Response:
        return web.Response(body=await asyncio.to_thread(_encoded_document), content_type="application/json")

    return describe


@cache
def _encoded_document() -> bytes:
    """This takes a tenth of a second, and few gateways are ever asked for it."""
    return msgspec.json.encode(_document())


def _document() -> Json:
    schemas: Json = {}
    paths: Json = {}
    for route, operation in _OPERATIONS.items():
        method, path = route.split()
        paths.setdefault(path, {})[method.lower()] = _describe(path, operation, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "draftmesh", "version": version("draftmesh")},
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {
                "key": {"type": "http", "scheme": "bearer", "description": "Needed only if the gateway has keys."},
                "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
                "password": {"type": "http", "scheme": "basic", "description": "The key, with any user name."},
            },
        },
    }


def _describe(path: str, operation: _Operation, schemas: Json) -> Json:
    """Returns the operation's description, and adds the structs that it refers to to `schemas`."""

    def content(kinds: Content) -> Json:
        return {media: {"schema": _schema(kind, schemas)} for media, kind in kinds.items()}

    described: Json = {
        "summary": operation.summary + ("; for the admin" if path in ADMIN_PATHS else ""),
        "security": [] if path in OPEN_PATHS else [{"key": []}, {"header": []}, {}],
        "responses": {
            "200": {"description": "Success.", "content": content(operation.answer)},
            "default": {"description": "A refusal or a failure.", "content": content(_json(operation.error))},
        },
    }
    if path in PAGE_PATHS:
        described["security"].append({"password": []})
    if events := described["responses"]["200"]["content"].get("text/event-stream"):
        events["schema"] = _event(events["schema"])
    if not operation.answer:
        del described["responses"]["200"]
    if operation.body:
        described["requestBody"] = {"required": True, "content": content(operation.body)}
    if "{name}" in path:
        described["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}]
    if operation.body is _UPLOAD:
        described["parameters"].append({"name": "shared", "in": "query", "schema": {"enum": [True, False, "keep"]}})
        described["parameters"].append({"name": "field", "in": "query", "schema": {"type": "string"}})
    if operation.body is _HEAD_FILE:
        described["parameters"] = [
            {"name": "shared", "in": "query", "schema": {"type": "boolean"}},
            {"name": "generation", "in": "query", "schema": {"type": "string"}},
        ]
    return described


def _event(chunk: Json) -> Json:
    data = {"type": "string", "contentMediaType": "application/json", "contentSchema": chunk}
    return {"type": "object", "properties": {"data": {"anyOf": [data, {"const": "[DONE]"}]}}}


def _schema(kind: object, schemas: Json) -> Json:
    [schema], structs = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
    if isinstance(kind, type) and issubclass(kind, ModelRequest):
        own = structs[kind.__name__]
        for name in own["properties"].keys() - own["required"]:  # In a request, null stands for absent.
            _allow_null(own["properties"], name)
    schemas.update(structs)
    return schema


def _allow_null(properties: Json, name: str) -> None:
    schema = properties[name]
    notes = {key: schema.pop(key) for key in ("description", "default") if key in schema}
    choices = schema.get("anyOf", [schema])
    properties[name] = notes | {"anyOf": [*(c for c in choices if c != {"type": "null"}), {"type": "null"}]}
