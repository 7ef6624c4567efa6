"""A model's chat template, rendered as transformers renders it, in a sandbox."""

import json
import re
import secrets
from datetime import datetime
from itertools import takewhile
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.formats.tools import HERMES, LLAMA, PROMPTED, Convention, render_tools_as_text
from draftmesh.services.gateway.generation.messages import ChatOptions, Json
from draftmesh.shared.model_files.base import ModelFiles

_QUESTION = {"role": "user", "content": "?"}
_PROBE_CALL = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {"x": 1}}}
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "A tool on offer.",
        "parameters": {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}},
    },
}
_PROBE_AS_WRITTEN = {
    HERMES: r'<tool_call>\s*\{"name": "probe", "arguments": \{"x": 1\}\}\s*</tool_call>',
    LLAMA: r'\{"name": "probe", "parameters": \{"x": 1\}\}',
}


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
        self.convention = self._find_convention()
        self._system_role = bool(self._probe([{"role": "system", "content": "!"}, _QUESTION], []))
        two = self._probe([*({"role": "system", "content": text} for text in ("Rule 1.", "Rule 2.")), _QUESTION], [])
        self._takes_several_system_messages = "Rule 1." in two and "Rule 2." in two

    def adapt(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        """What to render: the same, unless the template would refuse or drop tools or a second system message."""
        leading = [message["content"] for message in takewhile(lambda m: m["role"] == "system", messages)]
        if len(leading) > 1 and not self._takes_several_system_messages:
            messages = [{"role": "system", "content": "\n\n".join(leading)}, *messages[len(leading) :]]
        if self.convention is PROMPTED or (not tools and self._tool_template is not self._template):
            return render_tools_as_text(messages, tools, system_role=self._system_role), []
        return messages, tools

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

    def _find_convention(self) -> Convention:
        """A template has a convention if it shows the tools, and writes an earlier call that way."""
        chat = self._probe(
            [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]}], [_PROBE_TOOL]
        )
        found = (convention for convention, call in _PROBE_AS_WRITTEN.items() if re.search(call, chat))
        return next(found, PROMPTED) if "A tool on offer." in chat else PROMPTED

    def _probe(self, messages: list[Json], tools: list[Json]) -> str:
        try:
            return self.render(messages, tools)
        except DraftmeshError:
            return ""
