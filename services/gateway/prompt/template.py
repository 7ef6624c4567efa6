"""A model's chat template, rendered as transformers renders it, in a sandbox."""

import json
import secrets
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.generation.messages import ChatOptions, Json
from draftmesh.shared.model_files.base import ModelFiles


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


class ChatTemplate:
    def __init__(self, files: ModelFiles) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        source, for_tools = files.chat_template(), files.chat_template("tool_use")
        try:
            self._template = environment.from_string(source) if source else None
            self._tool_template = environment.from_string(for_tools) if for_tools else self._template
        except (ValueError, jinja2.TemplateError) as error:
            raise DraftmeshError(f"Cannot read the chat template in {files.path}: {error}.") from None
        self.source = source
        self.named_tokens = files.named_tokens
        self.has_tool_variant = self._tool_template is not self._template

    def render(self, messages: list[Json], tools: list[Json], options: ChatOptions = ChatOptions()) -> str:
        if not options.continue_final_message:
            return self._render(messages, tools, options)
        cut = str(secrets.randbits(128))
        final = messages[-1] | {"content": f"{messages[-1]['content']}{cut} "}
        start, found, rest = self._render([*messages[:-1], final], tools, options).rpartition(cut)
        if not found:
            message = "The chat template leaves the last message out, so it cannot be continued."
            raise DraftmeshError(message, param="continue_final_message")
        return start if rest.startswith(" ") else start.rstrip()  # The template trims what it is given.

    def _render(self, messages: list[Json], tools: list[Json], options: ChatOptions) -> str:
        template = self._tool_template if tools else self._template
        if template is None:
            raise DraftmeshError("This model has no chat template; use /v1/completions.", param="messages")
        try:
            chat = {
                "messages": messages,
                "tools": tools or None,
                "add_generation_prompt": options.add_generation_prompt,
            }
            return template.render({"documents": None} | self.named_tokens | options.variables | chat)
        # Templates walk tools' schemas, and meet shapes there that their authors did not expect.
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            problem = str(error).rstrip(".")
            raise DraftmeshError(f"The chat template refused the messages: {problem}.", param="messages") from None
