"""The bodies of /api/chat and /api/generate."""

from dataclasses import replace
from typing import Annotated, ClassVar, NamedTuple

import msgspec
from aiohttp import web
from msgspec import Meta, Raw

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.client_chat import ClientChat, Turn
from draftmesh.services.gateway.api.fields import MAX_MESSAGES, ConversationRequest, Count, TopCount, chat_options
from draftmesh.services.gateway.api.fitting import prompt_room
from draftmesh.services.gateway.api.foreign_fields import completion_fields
from draftmesh.services.gateway.api.ollama import go_template
from draftmesh.services.gateway.api.ollama.keep_alive import KeepAlive, seconds_of
from draftmesh.services.gateway.api.ollama.messages import Images, OllamaMessage, OllamaTool, pieces_of, turns_of
from draftmesh.services.gateway.api.ollama.options import OllamaOptions
from draftmesh.services.gateway.api.ollama.truncation import may_truncate
from draftmesh.services.gateway.api.reasoning import effort_of
from draftmesh.services.gateway.api.state import model_of, tenant_of
from draftmesh.services.gateway.generation.messages import Json, Message
from draftmesh.services.gateway.generation.request import Chat, Generation, Infill, RawPrompts
from draftmesh.services.gateway.generation.tools import MAX_TOOLS, Tool, check_schema_size, read_schema


class Fitted(NamedTuple):
    input: Chat | RawPrompts | Infill
    lost_messages: bool = False
    """Whether the oldest messages were left out."""


class OllamaRequest(ConversationRequest, frozen=True, kw_only=True):
    """The fields that /api/chat and /api/generate share."""

    any_content_type: ClassVar = True
    refused: ClassVar = completion_fields("`options.num_predict`", "`options.stop`", "`format`") | {
        "num_ctx": ("`options.num_ctx`",),
        "tools": ("/api/chat", []),
        "messages": ("/api/chat", []),
        "prompt": ("/api/generate", ""),
        "suffix": ("/api/generate", ""),
        "template": ("/api/generate", ""),
        "context": ("/api/generate", []),
        "raw": ("/api/generate", False),
        "images": ("", []),
        "tool_choice": ("/v1/chat/completions", "auto"),
        "parallel_tool_calls": ("/v1/chat/completions", True),
        "reasoning_effort": ("`think`",),
        "_debug_render_only": ("/tokenize", False),
    }

    stream: Annotated[bool, Meta(description="Send a line of JSON for each part of the answer.")] = True
    system: str = ""
    options: OllamaOptions = OllamaOptions()
    format: Annotated[Raw, Meta(description='"json", or a JSON schema.')] = msgspec.field(default_factory=Raw)
    keep_alive: KeepAlive = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    truncate: Annotated[bool | None, Meta(description="Leave out the oldest messages if a chat does not fit.")] = None
    shift: Annotated[bool | None, Meta(description="False ends the answer at num_ctx; true is refused.")] = None

    def __post_init__(self) -> None:
        self.options.refuse_unsupported()
        if self.shift:
            message = "`shift` is not supported, since an answer ends where the context does; leave it out."
            raise DraftmeshError(message, param="shift", code="unsupported_parameter")
        if self.top_logprobs and not self.logprobs:
            raise DraftmeshError("`top_logprobs` needs `logprobs` to be true.", param="top_logprobs")

    @property
    def keep_alive_s(self) -> float | None:
        return seconds_of(self.keep_alive)

    @property
    def is_empty(self) -> bool:
        """Whether the request only loads or unloads its model."""
        raise NotImplementedError

    async def fit(self, request: web.Request) -> Fitted:
        raise NotImplementedError

    def to_generation(self, input: Chat | RawPrompts | Infill, request: web.Request) -> Generation:
        generation = self.generation(
            input,
            tenant_of(request),
            max_model_len=self._max_model_len,
            json_schema=self._schema(),
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        model = model_of(request)
        generation = self.options.applied_to(generation, model.generator.sampling_defaults)
        return self.options.overriding(model.files.preset, generation)

    @property
    def _max_model_len(self) -> int | None:
        """Ollama lets an answer run past num_ctx by forgetting its start. Here it runs on in the model's context."""
        is_strict = self.shift is False or self.truncate is False or self.options.fills_context
        return self.options.context_tokens if is_strict else None

    @property
    def _asks_to_think(self) -> bool:
        return effort_of(self) not in (None, "none")

    def _schema(self) -> Json | None:
        if self.format == Raw(b'"json"'):
            return {"type": "object"}
        if len(self.format) and self.format != Raw(b'""') and not bytes(self.format).startswith(b"{"):
            raise DraftmeshError('`format` must be "json", or a JSON schema as an object.', param="format")
        return None if self.format == Raw(b'""') else read_schema(self.format, "format")

    async def _fit_chat(self, request: web.Request, turns: list[Turn], tools: list[Tool], param: str) -> Fitted:
        model = model_of(request)
        if self._asks_to_think and not model.encoder.format.reasoning:
            raise DraftmeshError(f"{model.name!r} does not support thinking; leave `think` out.", param="think")
        if self.system and not (turns and turns[0].message.role == "system" and turns[0].pieces == [self.system]):
            turns = [Turn(Message("system", ""), [self.system]), *turns]
        is_prefilled = bool(turns) and turns[-1].message.role == "assistant" and not turns[-1].message.tool_calls
        if is_prefilled and not any(turns[-1].pieces):
            turns, is_prefilled = turns[:-1], False
        served = model.pool.max_model_len()
        asked = self.options.context_tokens or served
        # A num_ctx below the served context is a request to shorten the history. A client that asks for more context
        # than there is gets an error instead, and does not lose what it meant to keep.
        truncate = True if self.truncate is None and asked < served else self.truncate
        chat = await ClientChat(
            turns=turns,
            # In Ollama, a model that can think does so unless it is told not to.
            options=chat_options(None, is_prefilled, self.chat_template_kwargs, effort_of(self) or "medium"),
            tools=tools,
            cache_salt=self.cache_salt,
            may_truncate=may_truncate(request, truncate) and asked <= served,
            max_prompt_tokens=min(asked, prompt_room(min(served, self._max_model_len or served))),
            param=param,
        ).resolve(request)
        return Fitted(chat, len(chat.messages) < len(turns))


class OllamaChatRequest(OllamaRequest, frozen=True, kw_only=True):
    """Answers a conversation, and continues a last message of the assistant's. Without messages, it loads the model."""

    messages: Annotated[list[OllamaMessage], Meta(max_length=MAX_MESSAGES)] = []
    tools: Annotated[list[OllamaTool], Meta(max_length=MAX_TOOLS)] = []

    @property
    def is_empty(self) -> bool:
        return not self.messages

    async def fit(self, request: web.Request) -> Fitted:
        check_schema_size(sum(len(tool.function.parameters) for tool in self.tools), "tools")
        tools = [tool.as_tool() for tool in self.tools]
        return await self._fit_chat(request, turns_of(self.messages), tools, "messages")


class OllamaGenerateRequest(OllamaRequest, frozen=True, kw_only=True):
    """Answers `prompt` as a user's message. Without a prompt or a suffix, it loads the model."""

    prompt: str = ""
    suffix: Annotated[str, Meta(description="The text after the gap that the model is to fill.")] = ""
    raw: Annotated[bool, Meta(description="Continue `prompt` as it stands, without a template.")] = False
    template: Annotated[
        str, Meta(max_length=go_template.MAX_TEMPLATE_CHARS, description="A Go template of variables and `if` alone.")
    ] = ""
    context: Annotated[list[Count], Meta(description="The `context` of the answer that this request follows.")] = []
    images: Images = []

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.images:
            raise DraftmeshError("`images` is not supported, because this model reads only text.", param="images")
        if self.raw:
            self._refuse_beside("`raw`", "template", "system", "context")
        elif self.template:
            self._refuse_beside("`template`", "context")
        elif self.suffix:
            self._refuse_beside("`suffix`", "system", "context")

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix)

    async def fit(self, request: web.Request) -> Fitted:
        model = model_of(request)
        if self.template:
            texts = {".System": self.system, ".Prompt": self.prompt, ".Suffix": self.suffix}
            return Fitted(RawPrompts([go_template.render(self.template, texts)], limit_must_fit=False))
        if self.suffix:
            room = (self.options.token_limit or 0) if may_truncate(request, self.truncate) else None
            return Fitted(Infill(prefix=self.prompt, suffix=self.suffix, answer_room=room, param="suffix"))
        if self.raw:
            return Fitted(RawPrompts([self.prompt], limit_must_fit=False))
        if not model.encoder.template.source:  # As in Ollama, a base model continues the prompt.
            self._refuse_beside("a model that has no chat template", "system")
            ids = await model.encoder.text(self.prompt, model.pool.max_model_len())
            repeats_start = bool(self.context) and ids[:1] == model.encoder.tokenizer.encode("").ids[:1]
            return Fitted(RawPrompts([self.context + ids[repeats_start:]], limit_must_fit=False))
        question = Turn(Message("user", ""), pieces_of(self.prompt, ()))
        chat, _ = await self._fit_chat(request, [question], [], "prompt")
        assert isinstance(chat, Chat)
        return Fitted(replace(chat, earlier_ids=self.context))

    def _refuse_beside(self, mode: str, *names: str) -> None:
        """Only a chat template can turn reasoning on, so `think` is refused beside every mode."""
        given = [name for name in names if getattr(self, name)] + ["think"] * self._asks_to_think
        if given:
            raise DraftmeshError(f"`{given[0]}` cannot go with {mode}.", param=given[0])
