"""The bodies of completion requests. A field that changes the output is honoured or refused, never dropped."""

import re
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw

from draftmesh.shared.errors import DraftmeshError

MAX_STOPS = 32
MAX_STOP_CHARS = 1024
MAX_CORPORA = 256

Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_CHARS)]
TokenLimit = Annotated[int, Meta(ge=1)]

# Fields that would change the output and are not implemented, each with the values at which it changes nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "top_k": (0, -1),
    "top_p": (1,),
    "min_p": (0,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "logits_processors": ([],),
    "stop_token_ids": ([],),
    "min_tokens": (0,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "echo": (False,),
    "suffix": ("",),
    "response_format": ({"type": "text"},),
    "tools": ([],),
    "tool_choice": ("auto", "none"),
    "functions": ([],),
    "function_call": ("auto", "none"),
    "audio": (),
    "modalities": (["text"],),
    # Other servers' extensions.
    "structured_outputs": (),
    "regex": (),
    "ebnf": (),
    "grammar": (),
    "json_schema": (),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "use_beam_search": (False,),
    "custom_logit_processor": (),
    "prompt_logprobs": (),
    "truncate_prompt_tokens": (),
    "skip_special_tokens": (True,),
    "include_stop_str_in_output": (False,),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "chat_template": (),
    "chat_template_kwargs": ({},),
}


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class TextPart(msgspec.Struct, frozen=True):
    type: Literal["text"]
    text: str


class Prediction(msgspec.Struct, frozen=True):
    type: Literal["content"]
    content: str | list[TextPart]

    @property
    def text(self) -> str:
        """Parts are pieces of one expected output, so nothing is put between them."""
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class Message(msgspec.Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    tool_calls: list[Raw] | None = None

    def __post_init__(self) -> None:
        if self.tool_calls:
            raise ValueError("`tool_calls` is not supported")
        if self.content is None:
            raise ValueError("A message needs `content`")

    def for_template(self) -> dict[str, str]:
        content = self.content or ""
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else "\n".join(part.text for part in content),
        }


class BaseRequest(msgspec.Struct, frozen=True, kw_only=True):
    model: str | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_n_sigma: float = 0.0
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] = []
    ignore_eos: bool = False
    speculation: bool = True
    prediction: Prediction | None = None
    corpora: Annotated[list[Annotated[str, Meta(max_length=128)]], Meta(max_length=MAX_CORPORA)] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: Annotated[str, Meta(min_length=1)] | None = None

    @property
    def token_limit(self) -> int | None:
        """None stands for the rest of the context."""
        return self.max_completion_tokens or self.max_tokens

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class CompletionRequest(BaseRequest, frozen=True, kw_only=True):
    prompt: Annotated[str, Meta(min_length=1)] | Annotated[list[Annotated[int, Meta(ge=0)]], Meta(min_length=1)]
    max_tokens: TokenLimit = 16


class ChatRequest(BaseRequest, frozen=True, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]


Request = TypeVar("Request", bound=BaseRequest)


def parse_request(body: bytes, kind: type[Request]) -> Request:
    try:
        fields = msgspec.json.decode(body, type=dict[str, Raw])
        fields = {name: value for name, value in fields.items() if value != Raw(b"null")}
        _refuse_unsupported(fields)
        request = msgspec.json.decode(msgspec.json.encode(fields), type=kind)
    except msgspec.ValidationError as error:
        field = re.search(r"(?:at `\$\.|required field `)(\w+)[^`]*`$", str(error))
        raise DraftmeshError(f"Invalid request: {error}.", param=field[1] if field else None) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DraftmeshError(f"The body is not valid JSON: {error}.") from None
    if request.stream_options and not request.stream:
        raise DraftmeshError("`stream_options` needs `stream` to be true.", param="stream_options")
    return request


def _refuse_unsupported(fields: dict[str, Raw]) -> None:
    for name, value in fields.items():
        if (name in _NEUTRAL_VALUES or name.startswith("guided_")) and not _is_neutral(name, value):
            raise DraftmeshError(f"`{name}` is not supported; leave it out.", param=name, code="unsupported_parameter")


def _is_neutral(name: str, raw: Raw) -> bool:
    if len(raw) > 256:  # No neutral value is long, and untyped decoding can take a hundred times the input's size.
        return False
    value = msgspec.json.decode(raw)
    # Python takes 0 for False, but `logprobs: 0` asks for logprobs.
    return any(
        value == neutral and isinstance(value, bool) == isinstance(neutral, bool)
        for neutral in _NEUTRAL_VALUES.get(name, ())
    )
