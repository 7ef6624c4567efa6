"""The `template` of /api/generate: the part of Go's template language that places a request's texts."""

import re
from collections.abc import Iterator, Mapping
from typing import NoReturn

from draftmesh.errors import DraftmeshError

MAX_TEMPLATE_CHARS = 64 << 10
_MAX_PROMPT_CHARS = 8 << 20
_SPACE = " \t\r\n"


def render(template: str, texts: Mapping[str, str]) -> str:
    """Renders variables, and `if`, `else` and `end` on one variable. The prompt ends where `.Response` stands.

    `texts` maps names such as ".Prompt" to their values.
    """
    conditions: list[bool] = []
    parts: list[str] = []
    for text, action in _scan(template):
        is_shown = all(conditions)
        parts.append(text * is_shown)
        match action.split():
            case [".Response"]:
                if is_shown:
                    break
            case [name] if name in texts:
                parts.append(texts[name] if is_shown else "")
            case ["if", name] if name in texts:
                conditions.append(bool(texts[name]))
            case ["else"] if conditions:
                conditions[-1] = not conditions[-1]
            case ["end"] if conditions:
                conditions.pop()
            case []:
                if conditions:
                    _refuse("has an `if` without `end`")
            case _:
                _refuse(f"has the action {action.strip()!r:.80}, but only {', '.join(texts)}, .Response and `if` work")
    if sum(map(len, parts)) > _MAX_PROMPT_CHARS:
        _refuse(f"gives a prompt of more than {_MAX_PROMPT_CHARS} characters")
    return "".join(parts)


def _scan(template: str) -> Iterator[tuple[str, str]]:
    """Yields each text with the action that follows it. The last action is empty."""
    text, *rest = template.split("{{")
    for chunk in rest:
        action, closing, after = chunk.partition("}}")
        if not (closing and action.strip(_SPACE + "-")):
            _refuse("has a `{{` that is empty or not closed")
        if re.match(r"-\s", action):
            text, action = text.rstrip(_SPACE), action[1:]
        if re.search(r"\s-\Z", action):
            after, action = after.lstrip(_SPACE), action[:-1]
        yield text, action
        text = after
    yield text, ""


def _refuse(problem: str) -> NoReturn:
    message = f"`template` {problem}; render the prompt yourself, and send it with `raw`."
    raise DraftmeshError(message, param="template", code="unsupported_parameter")
