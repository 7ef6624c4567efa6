"""Logs of requests, for `bench` and `replay`, in any format that a corpus's records can have."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.finding import find_sources
from draftmesh.services.ingest.records import read_records
from draftmesh.services.ingest.sources import InputSettings, Source
from draftmesh.shared.chats import RecordedMessage

Content = str | list[Annotated[int, msgspec.Meta(ge=0)]]
"""Text, or token ids."""
Row = TypeVar("Row", bound=msgspec.Struct)


class Exchange(NamedTuple):
    prompt: Content
    output: Content


class _PromptRow(msgspec.Struct):
    prompt: Annotated[str, msgspec.Meta(min_length=1)]


class _Choice(msgspec.Struct):
    message: RecordedMessage | None = None
    text: str = ""


class _Response(msgspec.Struct):
    """An API's whole answer, or just the message."""

    choices: list[_Choice] = []
    content: str | None = None

    def __post_init__(self) -> None:
        if not self.choices and self.content is None:
            raise ValueError("a response needs `choices` or `content`")

    @property
    def text(self) -> str:
        first = self.choices[0] if self.choices else _Choice(text=self.content or "")
        return first.message.text if first.message else first.text


class _ExchangeRow(msgspec.Struct):
    prompt: Content | None = None
    output: Content | None = None
    messages: list[RecordedMessage] | None = None
    conversations: list[RecordedMessage] | None = None
    # Other names for the output. They are checked only when used, since logs also put other things under them.
    response: Any = None
    completion: Any = None
    answer: Any = None

    def __post_init__(self) -> None:
        if self.messages is None:
            self.messages = self.conversations
        if self.output is None and not (self.messages and self.messages[-1].is_answer):
            given = next((each for each in (self.response, self.completion, self.answer) if each is not None), None)
            found = msgspec.convert(given, Content | _Response | None)
            self.output = found.text if isinstance(found, _Response) else found


def read_prompts(path: Path, encoding: str = "utf-8") -> list[str]:
    prompts = [row.prompt for _, _, row in _rows(path, encoding, _PromptRow, '{"prompt": "..."}')]
    if not prompts:
        raise DraftmeshError(f"{path} holds no prompts.")
    return prompts


def read_exchanges(path: Path, vocab_size: int, encoding: str = "utf-8") -> Iterator[Exchange]:
    """The requests that have an output, in order. Each assistant's turn in a chat is one."""
    unanswered = 0
    for source, line, row in _rows(path, encoding, _ExchangeRow, '{"prompt": ..., "output": ...} or a chat'):
        if row.prompt is not None and row.output is not None:
            exchanges = [Exchange(row.prompt, row.output)]
        elif row.messages is not None and (row.output is not None or any(m.is_answer for m in row.messages)):
            if row.output is None and not row.messages[-1].is_answer:
                unanswered += 1  # Its assistant's turns may be examples that the model never wrote.
                continue
            exchanges = _turns(row.messages, row.output)
        else:
            raise source.error(line, f"the row has no {_missing(row)}; replay needs each request and its answer")
        for exchange in exchanges:
            if (largest := max(_largest_id(exchange.prompt), _largest_id(exchange.output))) >= vocab_size:
                raise source.error(line, f"token id {largest} is outside the {vocab_size:,} tokens of --model")
            if exchange.output:
                yield exchange
    if unanswered:
        print(f'Chats left out, since they end in a question and have no "output": {unanswered:,}.', file=sys.stderr)


def _missing(row: _ExchangeRow) -> str:
    if row.messages is not None:
        return '"output" and no message with the role "assistant"'
    return '"prompt" or "messages"' if row.prompt is None else '"output"'


def _turns(messages: Sequence[RecordedMessage], output: Content | None) -> list[Exchange]:
    """With an `output`, the messages are its prompt alone: earlier turns have their own rows in such a log."""
    texts = [message.text for message in messages]
    if output is not None:
        return [Exchange("\n".join(texts), output)]
    return [Exchange("\n".join(texts[:i]), texts[i]) for i, m in enumerate(messages) if m.is_answer]


def _largest_id(content: Content) -> int:
    return 0 if isinstance(content, str) else max(content, default=0)


def _rows(path: Path, encoding: str, kind: type[Row], shape: str) -> Iterator[tuple[Source, int, Row]]:
    for source in find_sources([path], InputSettings(field="prompt", encoding=encoding), private=None):
        for line, value in read_records(source, kind.__struct_fields__):
            try:
                row = msgspec.convert(value, kind)
                msgspec.json.encode(row)  # Half a surrogate pair is legal in JSON, but no tokenizer takes it.
            except msgspec.ValidationError as error:
                raise source.error(line, f"expected a row like {shape} ({error})") from None
            except UnicodeEncodeError as error:
                half = ord(error.object[error.start])
                raise source.error(line, f"the text has \\u{half:x}, which is half of a character") from None
            yield source, line, row
