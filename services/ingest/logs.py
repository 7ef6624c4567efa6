"""Where a row of a log keeps its request and its answer. docs/reference/input-formats.md lists the shapes."""

import json
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from draftmesh.shared.chats import Part, RecordedMessage, joined

Row = dict[str, Any]
Content = str | list[Annotated[int, msgspec.Meta(ge=0)]]
"""Text, or token ids."""

ANSWER_KEYS = ("output", "response", "completion", "answer")
_REQUEST_KEYS = ("prompt", "messages", "conversations")
_WRAPPER_KEYS = ("proxy_server_request", "request", "body")
COLUMNS = (*_REQUEST_KEYS, *ANSWER_KEYS, "proxy_server_request", "call_type", "status")
"""The columns to read when a log is a table."""
_GENERATING_CALLS = ("completion", "responses", "messages")
_REPLY_KINDS = ("chat.completion", "chat.completion.chunk", "text_completion", "response", "message")
MISSING: Any = object()


class _Choice(msgspec.Struct):
    message: RecordedMessage | None = None
    text: str = ""


class _Reply(msgspec.Struct):
    """A whole response of the chat, completions, Responses or Messages API."""

    choices: list[_Choice] = []
    output: list[Part] | None = None
    content: str | list[Part] | None = None

    def __post_init__(self) -> None:
        if not self.choices and self.output is None and self.content is None:
            raise ValueError("a response needs `choices`, `output` or `content`")

    @property
    def text(self) -> str:
        first = self.choices[0] if self.choices else _Choice(text=joined(self.output or self.content))
        return first.message.text if first.message else first.text


def at_path(row: Row, path: str) -> Any:
    """Returns the value under the key `path`, or at a dotted path of keys and list indexes, or else `MISSING`."""
    if path in row:
        return row[path]
    value: Any = row
    for step in path.split("."):
        value = _parsed_if_json(value)
        try:
            value = value[int(step)] if isinstance(value, list) else value[step]
        except (LookupError, TypeError, ValueError):
            return MISSING
    return value


def has_failed(row: Row) -> bool:
    """Whether the row records an error, or a call that makes no text, such as an embedding."""
    if "custom_id" in row:
        response = row.get("response")
        return bool(row.get("error")) or (isinstance(response, dict) and response.get("status_code", 200) != 200)
    if kind := row.get("call_type"):  # LiteLLM
        is_empty = not _parsed_if_json(row.get("response"))
        return row.get("status") == "failure" or is_empty or not str(kind).endswith(_GENERATING_CALLS)
    return False


def request_of(row: Row) -> Row:
    """Returns the `prompt` and `messages` of the row or of the request that it wraps, or {} if it has neither."""
    for source in (row, *(_parsed_if_json(row.get(key)) for key in _WRAPPER_KEYS)):
        if isinstance(source, dict):
            chat = _parsed_if_json(source.get("messages")) or _parsed_if_json(source.get("conversations"))
            found = {"prompt": source.get("prompt"), "messages": chat or None}
            if source is not row and isinstance(given := source.get("input"), str | list):  # /v1/responses
                found["prompt"] = given if isinstance(given, str) else joined(msgspec.convert(given, list[Part]))
            if isinstance(chat, str):
                found = {"prompt": chat, "messages": None}
            if found["prompt"] is not None or found["messages"] is not None:
                return found
    return {}


def answer_of(row: Row, messages: list[RecordedMessage] | None) -> Any:
    """Returns the value in `row` that holds the answer, or None.

    If `messages` already ends in an answer, only the key `output` counts, because keys such as `response` may then hold
    anything.
    """
    if "choices" in row and "object" in row:
        return row
    has_ended = messages and messages[-1].is_answer and "call_type" not in row
    return next((row[key] for key in ANSWER_KEYS[: 1 if has_ended else None] if row.get(key) is not None), None)


def content_of(answer: Any) -> Content:
    """Returns the text or token ids in `answer`, which may be text, token ids, a message or an API's response.

    Raises `msgspec.ValidationError` for anything else.
    """
    if isinstance(reply := _parsed_if_json(answer), dict) and (reply is answer or _is_whole_reply(reply)):
        reply = reply["body"] if isinstance(reply.get("body"), dict) else reply
        return msgspec.convert(reply, RecordedMessage).text if "role" in reply else msgspec.convert(reply, _Reply).text
    content: Content = msgspec.convert({"output": answer}, _Output).output
    return content


def _is_whole_reply(value: Row) -> bool:
    """Whether `value` is an API's response object, and not a model's answer that happens to be JSON."""
    kind = str(value.get("object") or value.get("type"))
    return "id" in value and kind in _REPLY_KINDS and not value.keys().isdisjoint({"choices", "output", "role"})


class _Output(msgspec.Struct):
    output: Content


def _parsed_if_json(value: Any) -> Any:
    """Parses a string that holds a JSON object or array, which is how tables and databases store nested values."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
