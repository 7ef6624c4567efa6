"""/tokenize, /detokenize and /tokenizer_info, for clients that have no copy of the tokenizer."""

import asyncio
from typing import Annotated, ClassVar

import msgspec
from aiohttp import web
from msgspec import Meta, Raw

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.body import find_model, hold_model, read_request
from draftmesh.services.gateway.api.chat_messages import Conversation, turns_of
from draftmesh.services.gateway.api.client_chat import ClientChat
from draftmesh.services.gateway.api.fields import (
    AddGenerationPrompt,
    ContinueFinalMessage,
    Count,
    ModelRequest,
    TemplateKwargs,
    chat_options,
)
from draftmesh.services.gateway.api.reasoning import EnableThinking, ReasoningOptions, Think, Thinking, effort_of
from draftmesh.services.gateway.api.state import model_of
from draftmesh.services.gateway.generation.messages import Effort
from draftmesh.services.gateway.generation.tools import Tools
from draftmesh.services.gateway.prompt.worker_requests import require_in_vocabulary
from draftmesh.shared.responses import json_response

# These limits ignore the context, because clients tokenize a whole document in order to cut it into windows.
MAX_CHARS = MAX_TOKENS = 1 << 18

routes = web.RouteTableDef()


class TokenizeRequest(ModelRequest, frozen=True, kw_only=True):
    """The request has either `prompt` or `messages`."""

    task: ClassVar = None

    prompt: Annotated[str, Meta(max_length=MAX_CHARS)] | None = None
    messages: Conversation | None = None
    tools: Annotated[Tools, Meta(description="For `messages`.")] = msgspec.field(default_factory=list)
    add_special_tokens: Annotated[bool, Meta(description="For `prompt`; a chat's template supplies its own.")] = True
    add_generation_prompt: AddGenerationPrompt = None
    continue_final_message: ContinueFinalMessage = False
    chat_template_kwargs: TemplateKwargs = msgspec.field(default_factory=Raw)
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking: Thinking | bool | None = None
    enable_thinking: EnableThinking = None
    think: Think = None


class Tokenized(msgspec.Struct, frozen=True):
    tokens: list[int]
    count: int
    max_model_len: int


class DetokenizeRequest(ModelRequest, frozen=True, kw_only=True):
    task: ClassVar = None

    tokens: Annotated[list[Count], Meta(max_length=MAX_TOKENS)]


class Detokenized(msgspec.Struct, frozen=True):
    prompt: str


class TokenizerInfo(msgspec.Struct, frozen=True):
    eos_token: str | None
    bos_token: str | None
    pad_token: str | None
    chat_template: str | None


@routes.post("/tokenize")
async def tokenize(request: web.Request) -> web.Response:
    body = await read_request(request, TokenizeRequest)
    model = model_of(request)
    max_model_len = model.pool.max_model_len()
    if body.prompt is not None and body.messages is None and not body.tools:
        encode = model.tokenizer.encode_batch_fast
        ids = (await asyncio.to_thread(encode, [body.prompt], add_special_tokens=body.add_special_tokens))[0].ids
    elif body.messages is not None and body.prompt is None:
        await find_model(request, model.name, "generate")  # Only such a model has chats.
        effort = effort_of(body, body.reasoning_effort)
        options = chat_options(
            body.add_generation_prompt, body.continue_final_message, body.chat_template_kwargs, effort
        )
        chat = await ClientChat(turns=turns_of(body.messages), options=options, tools=body.tools).resolve(request)
        ids = (await model_of(request).generator.encode_chat(chat, speculation=False)).ids
    else:
        raise DraftmeshError("Send either `prompt`, or `messages` with any `tools`.", param="prompt")
    return json_response(Tokenized(ids, len(ids), max_model_len))


@routes.post("/detokenize")
async def detokenize(request: web.Request) -> web.Response:
    body = await read_request(request, DetokenizeRequest)
    require_in_vocabulary(body.tokens, model_of(request).pool.vocab_size(), "tokens")
    decode = model_of(request).tokenizer.decode_batch
    [text] = await asyncio.to_thread(decode, [body.tokens], skip_special_tokens=False)
    return json_response(Detokenized(text))


@routes.get("/tokenizer_info")
async def tokenizer_info(request: web.Request) -> web.Response:
    model = await find_model(request, request.query.get("model"), "generate")
    await hold_model(request)
    template = model.encoder.template
    named = template.named_tokens.get
    return json_response(TokenizerInfo(named("eos_token"), named("bos_token"), named("pad_token"), template.source))
