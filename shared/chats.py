"""Recorded chats, in OpenAI's form or ShareGPT's."""

import msgspec

_ASSISTANTS = ("assistant", "gpt", "chatgpt", "model")


class Part(msgspec.Struct):
    text: str | None = None


class RecordedMessage(msgspec.Struct):
    role: str | None = None
    content: str | list[Part] | None = None
    speaker: str | None = msgspec.field(name="from", default=None)
    value: str | list[Part] | None = None

    def __post_init__(self) -> None:
        if self.role is None and self.speaker is None:
            raise ValueError("Object missing required field `role`")

    @property
    def is_answer(self) -> bool:
        return (self.role or self.speaker) in _ASSISTANTS

    @property
    def text(self) -> str:
        content = self.content or self.value or ""
        return content if isinstance(content, str) else "".join(part.text or "" for part in content)
