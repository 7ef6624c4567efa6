"""The tools of /v1/responses, all as plain functions."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Raw

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.generation.messages import Label
from draftmesh.services.gateway.generation.tools import (
    MAX_TOOLS,
    AllowedChoice,
    AllowedTools,
    Function,
    NamedChoice,
    Tool,
    ToolChoice,
    ToolName,
)

_CUSTOM_SCHEMA = Raw(
    b'{"type": "object", "properties": {"input": {"type": "string", "description": "The whole input, as text."}}, '
    b'"required": ["input"], "additionalProperties": false}'
)


class InputFormat(msgspec.Struct, frozen=True):
    """A custom tool's grammar is shown to the model, and not enforced."""

    syntax: Label = ""
    definition: str = ""


class ResponsesTool(msgspec.Struct, frozen=True):
    """A function, a custom tool, or a namespace of those. Any other type is hosted."""

    type: Label
    name: ToolName | None = None
    description: str | None = None
    parameters: Raw = msgspec.field(default_factory=lambda: Raw(b"null"))
    strict: bool | None = None
    format: InputFormat | None = None
    tools: Annotated[list["ResponsesTool"], Meta(max_length=MAX_TOOLS)] = []


class ResponsesChoice(msgspec.Struct, frozen=True):
    type: Label
    name: Label = ""
    namespace: Label | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list["ResponsesChoice"], Meta(max_length=MAX_TOOLS)] = []

    def as_choice(self) -> ToolChoice:
        if self.type == "allowed_tools" and self.tools:
            return AllowedChoice(AllowedTools(self.mode, [tool._named() for tool in self.tools]))
        return self._named()

    def _named(self) -> NamedChoice:
        if self.type not in ("function", "custom"):
            raise _hosted(self.type, "tool_choice")
        return NamedChoice.of(flat_name(self.namespace, self.name))


class Origin(NamedTuple):
    """What a function stands for."""

    namespace: str | None
    name: str
    is_custom: bool


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def flatten(offered: Sequence[ResponsesTool]) -> tuple[list[Tool], dict[str, Origin]]:
    """Hosted tools beside the others are left out."""
    tools, origins = [], {}
    for outer in offered:
        namespace = outer.name if outer.type == "namespace" else None
        for tool in outer.tools if namespace else [outer]:
            if tool.type not in ("function", "custom"):
                continue
            if not tool.name:
                raise DraftmeshError(f"A tool of the type {tool.type} needs a `name` beside its `type`.", param="tools")
            name, description = flat_name(namespace, tool.name), tool.description or ""
            if tool.format and tool.format.definition:
                description += f"\nThe input must follow this {tool.format.syntax} grammar:\n{tool.format.definition}"
            origins[name] = Origin(namespace, tool.name, tool.type == "custom")
            tools.append(
                Tool(
                    "function",
                    Function(
                        name, description, _CUSTOM_SCHEMA if tool.type == "custom" else tool.parameters, tool.strict
                    ),
                )
            )
    if offered and not tools:
        raise _hosted(offered[0].type, "tools")
    if len(tools) > MAX_TOOLS:
        raise DraftmeshError(f"The request has {len(tools)} tools; the limit is {MAX_TOOLS}.", param="tools")
    return tools, origins


def _hosted(kind: str, param: str) -> DraftmeshError:
    return DraftmeshError(f"The tool `{kind}` is a hosted one, and this server hosts none.", param=param)
