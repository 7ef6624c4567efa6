"""/v1/rerank, in the form that Jina, Cohere, vLLM and llama.cpp have in common."""

import secrets
import time
from typing import Annotated, ClassVar, Literal

import msgspec
from aiohttp import web
from msgspec import UNSET, Meta, UnsetType

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.body import read_request
from draftmesh.services.gateway.api.embeddings import InputUsage
from draftmesh.services.gateway.api.fields import Count, ServedTier
from draftmesh.services.gateway.api.foreign_fields import Refusals
from draftmesh.services.gateway.api.state import CLIENT, model_of, tenant_of
from draftmesh.services.gateway.api.truncation import REFUSED, TruncatingRequest
from draftmesh.services.gateway.generation.embedding import Reranking
from draftmesh.shared.model_task import Task
from draftmesh.shared.responses import json_response
from draftmesh.shared.traffic import TALLY

PATHS = ("/v1/rerank", "/rerank", "/v2/rerank")
MAX_INSTRUCTION_CHARS = 4096

routes = web.RouteTableDef()


class RerankDocument(msgspec.Struct, frozen=True):
    """As in Cohere's API, any other keys are the client's own, and are not ranked."""

    text: str


class RerankRequest(TruncatingRequest, frozen=True, kw_only=True):
    task: ClassVar[Task | None] = "rerank"
    refused: ClassVar[Refusals] = REFUSED | {
        "texts": ("`documents`",),
        "rank_fields": ("texts as `documents`", [], ["text"]),
        "max_chunks_per_doc": ("`max_tokens_per_doc`",),
        "max_doc_length": ("`max_tokens_per_doc`",),
        **dict.fromkeys(["instruct", "prompt", "prompt_name"], ("`instruction`",)),
        **dict.fromkeys(["activation", "use_activation"], ("`raw_scores`", True)),
        "normalize": ("`raw_scores`",),
        "return_embeddings": ("/v1/embeddings", False),
    }

    query: str
    documents: list[str | RerankDocument]
    top_n: Annotated[Count, Meta(description="How many of the best documents to return; 0 is all.")] = 0
    top_k: Annotated[Count, Meta(description="Voyage's name for `top_n`.")] = 0
    return_documents: Annotated[bool, Meta(description="Give each result its document's text.")] = True
    max_tokens_per_doc: Annotated[
        Count, Meta(description="Cut each document to this many tokens, and further if it does not fit; 0 is off.")
    ] = 0
    max_tokens_per_query: Annotated[Count, Meta(description="Cut the query to this many tokens; 0 is off.")] = 0
    instruction: Annotated[
        Annotated[str, Meta(max_length=MAX_INSTRUCTION_CHARS)] | None,
        Meta(description="What counts as relevant. A model without a template reads it in front of the query."),
    ] = None
    raw_scores: Annotated[bool, Meta(description="Return logits, without the model's activation.")] = False


class Ranked(msgspec.Struct, frozen=True):
    index: int
    relevance_score: float
    document: RerankDocument | UnsetType = UNSET


class Ranking(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    object: Literal["list"] = "list"
    model: str
    results: list[Ranked]
    """The best comes first. Equal scores keep the order of the request."""
    usage: InputUsage
    service_tier: ServedTier | UnsetType = UNSET


async def rerank(request: web.Request) -> web.Response:
    arrived_s = time.monotonic()
    body = await read_request(request, RerankRequest)
    if body.top_n and body.top_k and body.top_n != body.top_k:
        raise DraftmeshError("`top_k` stands for `top_n`, and the two differ; send one of them.", param="top_k")
    model, documents = model_of(request), [each if isinstance(each, str) else each.text for each in body.documents]
    reranking = Reranking(
        query=body.query,
        documents=documents,
        tenant=tenant_of(request),
        priority=body.served_priority,
        instruction=body.instruction,
        truncate=body.may_truncate or bool(body.max_tokens_per_doc),
        max_tokens=body.token_limit,
        max_query_tokens=body.max_tokens_per_query or None,
        max_document_tokens=body.max_tokens_per_doc or None,
        raw_scores=body.raw_scores,
    )
    result = await model.embedder.rerank(reranking, request.app[CLIENT], arrived_s)
    request[TALLY] = result.tally
    scores, tokens = result.values.tolist(), result.tally.prompt_tokens
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or body.top_k or None]
    results = [Ranked(i, scores[i], RerankDocument(documents[i]) if body.return_documents else UNSET) for i in best]
    return json_response(
        Ranking(
            id=f"rerank-{secrets.token_hex(12)}",
            model=model.name,
            results=results,
            usage=InputUsage(tokens, tokens),
            service_tier=body.served_tier,
        )
    )


for _path in PATHS:
    routes.post(_path)(rerank)
