"""The tools of /v1/responses, all as plain functions."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Raw

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.toolbox import Toolbox, hosted_tool
from draftmesh.services.gateway.generation.messages import Label
from draftmesh.services.gateway.generation.tools import (
    MAX_TOOLS,
    AllowedChoice,
    AllowedTools,
    Function,
    NamedChoice,
    ToolChoice,
    ToolName,
)

NULL = Raw(b"null")
_CUSTOM_SCHEMA = Raw(
    b'{"type": "object", "properties": {"input": {"type": "string", "description": "The whole input, as text."}}, '
    b'"required": ["input"], "additionalProperties": false}'
)


class InputFormat(msgspec.Struct, frozen=True):
    """A custom tool's grammar is shown to the model, and not enforced."""

    type: Label = "grammar"
    syntax: Label = ""
    definition: str = ""


class ResponsesTool(msgspec.Struct, frozen=True, omit_defaults=True):
    """A function, a custom tool, a namespace of those, or a tool search that the client runs. Any other is hosted."""

    type: Label
    name: ToolName | None = None
    description: str | None = None
    parameters: Raw = msgspec.field(default_factory=lambda: NULL)
    strict: bool | None = None
    format: InputFormat | None = None
    defer_loading: bool | None = None
    execution: Label | None = None
    tools: Annotated[list["ResponsesTool"], Meta(max_length=MAX_TOOLS)] | None = None

    @property
    def is_client_search(self) -> bool:
        return self.type == "tool_search" and self.execution == "client"

    @property
    def is_hosted(self) -> bool:
        return self.type not in ("function", "custom", "namespace") and not self.is_client_search


ResponsesTools = Annotated[list[ResponsesTool], Meta(max_length=MAX_TOOLS)]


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
        if self.type not in ("function", "custom", "tool_search"):
            raise hosted_tool(self.type, "tool_choice")
        return NamedChoice.of(flat_name(self.namespace, self.name or self.type))


class ToolReference(msgspec.Struct, frozen=True):
    type: Label
    name: Label = ""
    namespace: Label | None = None


class ToolEntry(msgspec.Struct, frozen=True):
    definition: ResponsesTool | None = None
    reference: ToolReference | None = None


class ToolUpdate(msgspec.Struct, frozen=True):
    """The `tools` of a configuration_update item."""

    replace: Annotated[list[ToolEntry], Meta(max_length=MAX_TOOLS)] | None = None
    add: Annotated[list[ToolEntry], Meta(max_length=MAX_TOOLS)] = []
    remove: Annotated[list[ToolReference], Meta(max_length=MAX_TOOLS)] = []


class Origin(NamedTuple):
    """What a function stands for."""

    namespace: str | None
    name: str
    item_type: str = "function_call"
    """The type of the output item that reports a call of it."""


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class ResponsesToolbox:
    """Turns tools into functions, and remembers what each function stands for."""

    def __init__(self, declared: Sequence[ResponsesTool]) -> None:
        self.functions = Toolbox()
        self.origins: dict[str, Origin] = {}
        self._namespaces: dict[str, dict[str, None]] = {}
        # Without a search that the client runs, nothing would ever load a deferred tool, so it is offered at once.
        self._has_search = any(tool.is_client_search for tool in declared)
        for tool, function in self._flatten(declared):
            self.functions.declare(function, is_deferred=self._has_search and bool(tool.defer_loading))
        for tool in declared:
            if tool.is_hosted:
                self.functions.declare_hosted(tool.type)

    def add(self, tools: Sequence[ResponsesTool], *, may_defer: bool) -> list[str]:
        """Adds the tools that an item defines, and returns the names of their functions."""
        self._has_search |= any(tool.is_client_search for tool in tools)
        names = []
        for tool, function in self._flatten(tools):
            self.functions.add(function, is_deferred=may_defer and self._has_search and bool(tool.defer_loading))
            names.append(function.name)
        return names

    def update(self, update: ToolUpdate) -> None:
        if update.replace is not None:
            self.functions.unload()
        for reference in dict.fromkeys(update.remove):
            self.functions.unload(self._names(reference))
        entries = [*(update.replace or ()), *update.add]
        self.add([entry.definition for entry in entries if entry.definition], may_defer=True)
        for reference in dict.fromkeys(entry.reference for entry in entries if entry.reference):
            for name in self._names(reference):
                self.functions.load(name)

    def _names(self, reference: ToolReference) -> list[str]:
        if reference.type == "namespace":
            return list(self._namespaces.get(reference.name, ()))
        return [flat_name(reference.namespace, reference.name or reference.type)]

    def _flatten(self, tools: Sequence[ResponsesTool]) -> Iterator[tuple[ResponsesTool, Function]]:
        for outer in tools:
            namespace = outer.name if outer.type == "namespace" else None
            for tool in (outer.tools or ()) if namespace else [outer]:
                if not tool.is_hosted and tool.type != "namespace":
                    yield tool, self._function(namespace, tool)

    def _function(self, namespace: str | None, tool: ResponsesTool) -> Function:
        if not (own_name := "tool_search" if tool.is_client_search else tool.name):
            raise DraftmeshError(f"A tool of the type {tool.type} needs a `name` beside its `type`.", param="tools")
        name, description = flat_name(namespace, own_name), tool.description or ""
        if tool.format and tool.format.definition:
            description += f"\nThe input must follow this {tool.format.syntax} grammar:\n{tool.format.definition}"
        item_type = "custom_tool_call" if tool.type == "custom" else f"{tool.type}_call"
        self.origins[name] = Origin(namespace, own_name, item_type)
        if namespace:
            self._namespaces.setdefault(namespace, {})[name] = None
        return Function(name, description, _CUSTOM_SCHEMA if tool.type == "custom" else tool.parameters, tool.strict)
