"""The tools that a request offers."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Raw

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.generation.messages import Json, read_object

MAX_TOOLS = 1024
MAX_SCHEMA_BYTES = 256 << 10
"""The limit of one schema."""
MAX_TOTAL_SCHEMA_BYTES = 2 << 20
"""The limit of all the schemas in `tools` together, which leaves 2 KiB for each of `MAX_TOOLS`."""


ToolName = Annotated[str, Meta(pattern=r"^[\x21\x23-\x5b\x5d-\x7e]+$(?!\n)", max_length=128)]
"""A function's name, in the printable ASCII characters that JSON writes without escapes."""


class Function(msgspec.Struct, frozen=True):
    name: ToolName
    description: str | None = None
    parameters: Raw = msgspec.field(default_factory=Raw)
    strict: bool | None = None

    @property
    def schema(self) -> Json:
        schema = read_schema(self.parameters, "tools")
        if schema is None:
            return {"type": "object", "properties": {}, "additionalProperties": False}
        if schema.get("type", "object") != "object":
            raise DraftmeshError(f"The parameters of `{self.name}` must have the type object.", param="tools")
        return schema | {"type": "object"}

    @property
    def chars(self) -> int:
        return len(self.name) + len(self.description or "") + len(self.parameters)

    def for_template(self) -> Json:
        function = {"name": self.name, "description": self.description or "", "parameters": self.schema}
        return {"type": "function", "function": function}


class Tool(msgspec.Struct, frozen=True):
    type: Literal["function"]
    function: Function


class _Name(msgspec.Struct, frozen=True):
    name: Annotated[str, Meta(max_length=128)]


class NamedChoice(msgspec.Struct, frozen=True, tag_field="type", tag="function"):
    function: _Name

    @classmethod
    def of(cls, name: str) -> "NamedChoice":
        return cls(_Name(name))


class AllowedTools(msgspec.Struct, frozen=True):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedChoice], Meta(min_length=1, max_length=MAX_TOOLS)]


class AllowedChoice(msgspec.Struct, frozen=True, tag_field="type", tag="allowed_tools"):
    """The model is shown all tools, which keeps its prompt cached, but may call only these."""

    allowed_tools: AllowedTools


Tools = Annotated[list[Tool], Meta(max_length=MAX_TOOLS)]
ToolChoice = Literal["none", "auto", "required"] | NamedChoice | AllowedChoice


def read_schema(raw: Raw, param: str) -> Json | None:
    """Schemas stay raw until their size is known, since untyped decoding can take a hundred times as much memory."""
    check_schema_size(len(raw), param, MAX_SCHEMA_BYTES)
    return None if raw in (Raw(), Raw(b"null")) else read_object(raw, f"A schema in `{param}`", param)


def check_schema_size(size_bytes: int, param: str, limit: int = MAX_TOTAL_SCHEMA_BYTES) -> None:
    if size_bytes > limit:
        message = f"`{param}` has {size_bytes} bytes of schema, and the limit is {limit}."
        raise DraftmeshError(message, param=param)
