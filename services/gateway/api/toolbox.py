"""The tools that the model is offered, which a conversation may change as it goes."""

from collections.abc import Iterable

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.generation.tools import (
    MAX_TOOLS,
    AllowedChoice,
    Function,
    NamedChoice,
    Tool,
    ToolChoice,
)


class Toolbox:
    """A deferred tool is defined, but the model sees it only once the conversation has loaded it."""

    def __init__(self) -> None:
        self._defined: dict[str, Function] = {}
        self._loaded: dict[str, None] = {}
        self._hosted: list[str] = []

    def declare(self, function: Function, *, is_deferred: bool) -> None:
        """Adds an entry of the request's `tools`."""
        if function.name in self._defined:
            raise DraftmeshError(f"Several tools have the name `{function.name}`.", param="tools")
        self.add(function, is_deferred=is_deferred)

    def declare_hosted(self, kind: str) -> None:
        """A hosted tool is left out if there are other tools, and is refused otherwise."""
        self._hosted.append(kind)

    def add(self, function: Function, *, is_deferred: bool = False) -> None:
        """Adds a tool that the conversation defines. It replaces any earlier tool of the same name."""
        self._defined[function.name] = function
        if len(self._defined) > MAX_TOOLS:
            raise DraftmeshError(f"The request defines more than {MAX_TOOLS} tools, which is the limit.", param="tools")
        if not is_deferred:
            self.load(function.name)

    def load(self, name: str) -> None:
        """An unknown name is ignored, because a history may mention a tool that the client no longer has."""
        if name in self._defined:
            self._loaded[name] = None

    def unload(self, names: Iterable[str] | None = None) -> None:
        """Without `names`, withdraws all tools."""
        for name in list(self._loaded) if names is None else names:
            self._loaded.pop(name, None)

    def offered(self, choice: ToolChoice) -> list[Tool]:
        """Returns the tools in the order in which they were loaded. Naming a tool in `choice` loads it."""
        if self._hosted and not self._defined:
            raise hosted_tool(self._hosted[0], "tools")
        if isinstance(choice, NamedChoice | AllowedChoice):
            for named in [choice] if isinstance(choice, NamedChoice) else choice.allowed_tools.tools:
                self.load(named.function.name)
        return [Tool("function", self._defined[name]) for name in self._loaded]


def hosted_tool(kind: str, param: str) -> DraftmeshError:
    return DraftmeshError(f"The tool `{kind}` is a hosted one, and this server hosts none.", param=param)
