"""The messages of a chat completion."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from draftmesh.services.gateway.api.client_chat import Turn
from draftmesh.services.gateway.api.fields import MAX_MESSAGES
from draftmesh.services.gateway.api.files.attachments import (
    AUDIO,
    IMAGE,
    VIDEO,
    EncodedFile,
    Piece,
    remote_file,
    unknown_part,
)
from draftmesh.services.gateway.generation import messages
from draftmesh.services.gateway.generation.messages import MAX_CALLS, MAX_PARTS, Label, TextPart, ToolCall

_REASONING_TYPES = ("reasoning", "thinking", "redacted_thinking")
_MEDIA = {"image_url": IMAGE, "image": IMAGE, "input_audio": AUDIO, "audio_url": AUDIO, "video_url": VIDEO}


class PartFile(msgspec.Struct, frozen=True):
    filename: Annotated[str, Meta(max_length=4096)] | None = None
    file_data: str | None = None


class ChatPart(msgspec.Struct, frozen=True):
    """Text, a refusal, an assistant's reasoning, or a file. The model is told that any other part was left out."""

    type: Label
    text: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    thinking: str | Annotated[list[TextPart], Meta(max_length=MAX_PARTS)] | None = None
    file: PartFile | None = None

    def __post_init__(self) -> None:
        if self.type == "text" and self.text is None:
            raise ValueError("A text part needs `text`")

    def as_piece(self) -> Piece:
        if self.type in ("text", "refusal"):
            return self.text or self.refusal or ""
        if self.type == "file" and self.file:
            name = self.file.filename or ""
            return EncodedFile.of(name, self.file.file_data) if self.file.file_data else remote_file(name)
        return _MEDIA.get(self.type) or unknown_part(self.type)

    def as_reasoning(self) -> str:
        thinking = "".join(part.text for part in self.thinking) if isinstance(self.thinking, list) else self.thinking
        return self.reasoning or thinking or self.text or ""


class Message(msgspec.Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[ChatPart], Meta(max_length=MAX_PARTS)] | None = None
    tool_calls: Annotated[list[ToolCall], Meta(max_length=MAX_CALLS)] | None = None
    tool_call_id: Label | None = None
    name: Label | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    # The legacy form of a call is declared so that it is refused, since an undeclared field would be ignored.
    function_call: None = None

    def __post_init__(self) -> None:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("Only an assistant's message can have `tool_calls`")
        if self.content is None and self.role != "assistant":
            raise ValueError("A message needs `content`")

    def as_turn(self) -> Turn:
        parts = (
            self.content if isinstance(self.content, list) else [ChatPart("text", self.content or self.refusal or "")]
        )
        reasoning_types = _REASONING_TYPES if self.role == "assistant" else ()
        reasoning = "".join(part.as_reasoning() for part in parts if part.type in reasoning_types)
        message = messages.Message(
            self.role,
            "",
            self.tool_calls,
            self.tool_call_id,
            self.name,
            reasoning_content=self.reasoning_content or self.reasoning or reasoning,
        )
        return Turn(message, [part.as_piece() for part in parts if part.type not in reasoning_types])


Conversation = Annotated[
    Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)] | Message,
    Meta(description="One message alone counts as a list of one."),
]


def turns_of(conversation: Conversation) -> list[Turn]:
    return [message.as_turn() for message in (conversation if isinstance(conversation, list) else [conversation])]
