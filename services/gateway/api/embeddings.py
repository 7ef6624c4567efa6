"""/v1/embeddings, as OpenAI has it, with the fields that vLLM and others add."""

import asyncio
import time
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, cast

import msgspec
from aiohttp import web
from msgspec import Meta, Raw

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.body import read_request
from draftmesh.services.gateway.api.fields import Count, Name, ServedTier
from draftmesh.services.gateway.api.foreign_fields import Refusals
from draftmesh.services.gateway.api.state import CLIENT, model_of, tenant_of
from draftmesh.services.gateway.api.truncation import REFUSED, TruncatingRequest
from draftmesh.services.gateway.embed import Values
from draftmesh.services.gateway.generation.embedding import Embedding
from draftmesh.services.gateway.prompt.texts import TextEncoder
from draftmesh.shared.model_task import Task
from draftmesh.shared.responses import json_response
from draftmesh.shared.traffic import TALLY

_INLINE_VALUES = 1 << 14
_CL100K_TOKENS = 100_277
_UTF8_CONTINUATION_IDS = frozenset([*range(94, 124), *range(222, 256)])
"""The ids that tiktoken's encodings have for the bytes 0x80 to 0xBF, with which no text can start."""
_INPUT_TYPES = {
    **dict.fromkeys(["query", "search_query"], ("query", "search_query")),
    **dict.fromkeys(["document", "passage", "search_document"], ("document", "passage", "corpus", "search_document")),
}
"""Maps what Cohere, Voyage and NVIDIA call an input to the names that models have for its prompt."""

routes = web.RouteTableDef()


class EmbeddingRequest(TruncatingRequest, frozen=True, kw_only=True):
    task: ClassVar[Task | None] = "embed"
    refused: ClassVar[Refusals] = REFUSED | {
        **dict.fromkeys(["instruction", "prompt"], ("`prompt_name`, or put the text in front of each input", "")),
        "task": ("`prompt_name`",),
        "messages": ("`input`",),
        "output_dimension": ("`dimensions`",),
        "truncate_dim": ("`dimensions`",),
        **dict.fromkeys(["normalized", "normalize_embeddings", "embd_normalize", "use_activation"], ("`normalize`",)),
        **dict.fromkeys(["embedding_type", "output_dtype", "embed_dtype", "precision"], ("", "float", "float32")),
        "embedding_types": ("", ["float"]),
        "endianness": ("", "little", "native"),
        **dict.fromkeys(["late_chunking", "return_multivector", "return_sparse"], ("", False)),
    }

    input: Annotated[
        str | list[str | Count | list[Count]], Meta(description="A text, texts, token ids, or lists of token ids.")
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[
        Annotated[int, Meta(ge=1)] | None, Meta(description="Keep this many leading values, before normalizing.")
    ] = None
    normalize: Annotated[bool | None, Meta(description="Scale to a length of 1. By default the model decides.")] = None
    prompt_name: Annotated[Name | None, Meta(description="The model's prompt to put in front of each text.")] = None
    input_type: Annotated[Name | None, Meta(description='Picks that prompt by "query" or "document".')] = None
    add_special_tokens: Annotated[
        bool | None, Meta(description="By default true for texts. With ids, either value says they are the model's.")
    ] = None


class Vector(msgspec.Struct, frozen=True, kw_only=True):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | bytes
    """In base64, the values are little-endian float32."""


class InputUsage(msgspec.Struct, frozen=True):
    prompt_tokens: int
    total_tokens: int


class VectorList(msgspec.Struct, frozen=True, kw_only=True):
    object: Literal["list"] = "list"
    model: str
    data: list[Vector]
    usage: InputUsage
    service_tier: ServedTier | msgspec.UnsetType = msgspec.UNSET


@routes.post("/v1/embeddings")
async def embeddings(request: web.Request) -> web.Response:
    arrived_s = time.monotonic()
    body = await read_request(request, EmbeddingRequest)
    model = model_of(request)
    inputs, texts = _inputs(body), model.embedder.texts
    has_ids = bool(inputs) and not isinstance(inputs[0], str)
    if has_ids:
        _check_ids(body, cast(list[list[int]], inputs), texts)
    embedding = Embedding(
        inputs=inputs,
        tenant=tenant_of(request),
        priority=body.served_priority,
        truncate=body.may_truncate,
        max_tokens=body.token_limit,
        add_special_tokens=not has_ids if body.add_special_tokens is None else body.add_special_tokens,
        prompt_name=_prompt_name(body, texts.spec.prompts),
        dimensions=body.dimensions,
        normalize=body.normalize,
    )
    result = await model.embedder.embed(embedding, request.app[CLIENT], arrived_s)
    request[TALLY] = result.tally
    vectors, tokens, form = result.values, result.tally.prompt_tokens, body.encoding_format
    data = _data(vectors, form) if vectors.size < _INLINE_VALUES else await asyncio.to_thread(_data, vectors, form)
    usage = InputUsage(tokens, tokens)
    return json_response(VectorList(model=model.name, data=data, usage=usage, service_tier=body.served_tier))


def _inputs(body: EmbeddingRequest) -> list[str] | list[list[int]]:
    if isinstance(body.input, str):
        return [body.input]
    if len(kinds := set(map(type, body.input))) > 1:
        raise DraftmeshError("`input` must hold only texts, only ids, or only lists of ids.", param="input")
    return cast(list[str] | list[list[int]], [body.input] if kinds == {int} else body.input)


def _check_ids(body: EmbeddingRequest, inputs: list[list[int]], texts: TextEncoder) -> None:
    """Refuses ids that may be tiktoken's, which LangChain sends in place of texts by default.

    They often lie inside the model's vocabulary, and would give vectors that look right and mean nothing. So ids pass
    only if the request vouches for them, or if they have the model's special tokens and cannot be LangChain's.
    """
    for param in ("prompt_name", "input_type"):
        if getattr(body, param) is not None:
            raise DraftmeshError(f"`{param}` needs texts as `input`, not ids.", param=param)
    if body.add_special_tokens is not None:
        return
    opening, closing = texts.opening, texts.closing
    is_framed = bool(opening or closing) and all(
        ids[: len(opening)] == opening and ids[len(ids) - len(closing) :] == closing for ids in inputs
    )
    # To tiktoken, the ids of XLM-R's special tokens are a "!" and a "#". LangChain always sends a list of lists.
    if is_framed and (
        isinstance(body.input[0], int)
        or any(ids[0] in _UTF8_CONTINUATION_IDS or max(ids) >= _CL100K_TOKENS for ids in inputs)
    ):
        return
    raise DraftmeshError(
        "`input` has token ids that may be tiktoken's and not this model's, and would then give meaningless vectors. "
        "Send texts: give LangChain's OpenAIEmbeddings `check_embedding_ctx_length=False`. If the ids are the model's "
        'own, say so with `"add_special_tokens"`: false if they have its special tokens, and true if they lack them.',
        param="input",
        code="foreign_token_ids",
    )


def _prompt_name(body: EmbeddingRequest, prompts: Mapping[str, str]) -> str | None:
    if body.input_type is None:
        return body.prompt_name
    if body.prompt_name is not None:
        raise DraftmeshError("Send either `input_type` or `prompt_name`.", param="input_type")
    for name in (body.input_type, *_INPUT_TYPES.get(body.input_type, ())):
        if name in prompts:
            return name
    raise DraftmeshError(
        f"The model's files have no prompt for the `input_type` {body.input_type!r}; leave it out, and put any prefix "
        "that the model expects in front of each input.",
        param="input_type",
    )


def _data(vectors: Values, form: str) -> list[Vector]:
    """Encodes the vectors one by one, since a single call for all would hold the GIL, and so stall every stream."""
    entries = (
        Vector(index=index, embedding=vector.astype("<f4").tobytes() if form == "base64" else vector.tolist())
        for index, vector in enumerate(vectors)
    )
    return cast(list[Vector], [Raw(msgspec.json.encode(entry)) for entry in entries])
