"""A model's chat template, rendered as transformers renders it, in a sandbox."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from draftmesh.shared.errors import DraftmeshError


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _read_config(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _read_source(folder: Path, config: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text(encoding="utf-8")
    source: str | list[dict[str, str]] | None = config.get("chat_template")
    if isinstance(source, list):
        return next((entry["template"] for entry in source if entry["name"] == "default"), None)
    return source


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            config = _read_config(folder / "special_tokens_map.json") | _read_config(folder / "tokenizer_config.json")
            source = _read_source(folder, config)
            self._template = environment.from_string(source) if source else None
        except (OSError, ValueError, jinja2.TemplateError) as error:
            raise DraftmeshError(f"Cannot read the chat template in {folder}: {error}.") from None
        self._named_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    def render(self, messages: list[dict[str, str]]) -> str:
        if self._template is None:
            raise DraftmeshError("This model has no chat template; use /v1/completions.", param="messages")
        try:
            return self._template.render(
                messages=messages, tools=None, documents=None, add_generation_prompt=True, **self._named_tokens
            )
        except jinja2.TemplateError as error:
            problem = str(error).rstrip(".")
            raise DraftmeshError(f"The chat template refused the messages: {problem}.", param="messages") from None
