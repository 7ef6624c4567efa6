"""The prompt's files as a tool call would quote them.

An edit call repeats a file that the prompt holds, but inside a JSON string, and without the line numbers that the
agent's read tool added. Its tokens then differ at every line.
These spellings are drafted from, and never shown to the model.
"""

import json
import re
from collections.abc import Sequence

from draftmesh.services.gateway.formats.format import CallFormat
from draftmesh.services.gateway.generation.messages import Message

MAX_CHARS = 128 << 10
_LINE_NUMBER = re.compile(r"^(?: *|L)\d+(?:\t|\u2192|[:|] ?)", re.MULTILINE)
_LEAST_LINES = 3


def quoted_texts(messages: Sequence[Message], calls: CallFormat) -> str:
    """Returns the quoted spellings of the latest messages, in at most `MAX_CHARS`."""
    spellings: dict[str, None] = {}
    room = MAX_CHARS
    for message in reversed(messages):
        text = message.text[:room]
        if message.role not in ("user", "tool") or (lines := text.count("\n")) < _LEAST_LINES:
            continue
        plain, numbered = _LINE_NUMBER.subn("", text)
        spelling = plain if 2 * numbered > lines else text
        if calls.arguments not in ("tags", "gemma"):
            spelling = json.dumps(spelling, ensure_ascii=False)[1:-1]
        if spelling != text and spelling not in spellings:
            spellings[spelling] = None
            room = max(0, room - len(spelling))
    return "\n".join(reversed(spellings))
