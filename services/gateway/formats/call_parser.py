"""A streaming parser that separates tool calls from text."""

import re
import secrets
from collections.abc import Callable

import msgspec

from draftmesh.services.gateway.formats.tools import ToolUse
from draftmesh.services.gateway.generation.events import ToolCallDelta
from draftmesh.services.gateway.generation.messages import Json

_HEAD = re.compile(r'[^{]*\{\s*"name"\s*:\s*"([^"]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_THINK, _END_THINK = "<think>", "</think>"


class _WholeCall(msgspec.Struct):
    name: str
    arguments: Json | None = None
    parameters: Json | None = None


class CallParser:
    """Reads one character at a time, so the result cannot depend on how the text was cut into pieces.

    A call that starts with its name is passed on as it comes. One in another order is held until its object closes.
    What turns out to be no call of an offered function is text, and so is a call inside `<think>`. Space around calls
    is dropped.
    """

    def __init__(self, use: ToolUse) -> None:
        self._names = {function.name for function in use.callable}
        self._opening, self._closing = use.convention.tags or ("", ";")
        self._may_reason = not use.required  # A grammar that requires a call leaves no room for it.
        self._read: Callable[[str], None] = (
            self._reasoning if use.starts_in_reasoning and self._may_reason else self._text
        )
        self._tail = ""
        """The last characters of the answer, as many as `_END_THINK` has."""
        self._content = ""
        self._deltas: list[ToolCallDelta] = []
        self._held = ""
        self.calls = 0
        self._depth = 0
        self._in_string = self._escaped = False

    @property
    def called(self) -> bool:
        """Whether there are calls, and the arguments of all are complete."""
        return self.calls > 0 and self._read != self._arguments

    def push(self, text: str, *, last: bool) -> tuple[str, list[ToolCallDelta]]:
        """The text that is now certain, and at most one delta of each call."""
        self._content, self._deltas = "", []
        for char in text:
            self._tail = (self._tail + char)[-len(_END_THINK) :]
            self._read(char)
            if self._may_reason and self._tail.endswith(_THINK) and self._read in (self._text, self._prose):
                self._release()
                self._read = self._reasoning
        if last and self._read != self._after_call and (self._held.strip() or not self.calls):
            self._release()
        return self._content, self._deltas

    def _text(self, char: str) -> None:
        start = (self._held + char).lstrip()
        tagged = start.startswith(self._opening)
        if self._opening.startswith(start) or (tagged and char.isspace()):
            self._held += char
        elif tagged and char == "{":
            self._read = self._head
            self._head(char)
        elif self._held and self._opening:
            self._release()
            self._text(char)
        else:
            self._held += char
            self._release()

    def _prose(self, char: str) -> None:
        self._content += char

    def _reasoning(self, char: str) -> None:
        self._content += char
        if self._tail == _END_THINK:
            self._read = self._text

    def _head(self, char: str) -> None:
        self._held += char
        self._scan(char)
        if char == "{" and self._depth == 2 and (head := _HEAD.fullmatch(self._held)) and head[1] in self._names:
            self._begin_call(head[1], char)
            self._read = self._arguments
        elif not self._depth:
            self._whole_call()

    def _whole_call(self) -> None:
        try:
            call = msgspec.json.decode(self._held[self._held.index("{") :], type=_WholeCall)
        except (msgspec.DecodeError, RecursionError):
            call = None
        arguments = call and (call.parameters if call.arguments is None else call.arguments)
        # Without tags, a name alone could well be an answer in JSON.
        if call and call.name in self._names and (arguments is not None or self._opening):
            self._begin_call(call.name, msgspec.json.encode(arguments or {}).decode())
            self._read = self._after_call
        else:
            self._release()

    def _arguments(self, char: str) -> None:
        if not self._deltas:
            self._deltas.append(ToolCallDelta(self.calls - 1, ""))
        self._deltas[-1].arguments += char
        self._scan(char)
        if self._depth == 1:
            self._read = self._after_call

    def _after_call(self, char: str) -> None:
        if self._depth:
            self._scan(char)
            return
        self._held += char
        if self._held.lstrip() == self._closing:
            self._held, self._read = "", self._text
        elif not self._closing.startswith(self._held.lstrip()):
            held, self._held, self._read = self._held, "", self._text
            for again in held:
                self._read(again)

    def _scan(self, char: str) -> None:
        if self._escaped:
            self._escaped = False
        elif char == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = char == "\\"
        else:
            self._depth += (char == "{") - (char == "}")

    def _begin_call(self, name: str, arguments: str) -> None:
        call_id = f"call_{secrets.token_hex(12)}"
        self._deltas.append(ToolCallDelta(self.calls, arguments, name, call_id))
        self.calls += 1
        self._held = ""

    def _release(self) -> None:
        self._content += self._held
        self._held = ""
        self._read = self._text if self._opening else self._prose
