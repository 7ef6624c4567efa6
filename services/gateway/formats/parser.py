"""The streaming parser that cuts an answer into reasoning, text and tool calls."""

import secrets
from collections.abc import Callable

import msgspec

from draftmesh.services.gateway.formats.arguments import LiteralReader, read_json, read_tags
from draftmesh.services.gateway.formats.format import Format
from draftmesh.services.gateway.formats.scanner import SPACE, Reader, Scanner, marker_of, pattern_of
from draftmesh.services.gateway.formats.tools import ToolUse
from draftmesh.services.gateway.generation.events import Part, Reasoning, Text, ToolCallDelta

_LABELS = r'(?:"(?:type|id)"\s*:\s*"[^"]{0,128}"\s*,\s*){0,2}'
_OBJECT_HEAD = rf'\{{\s*{_LABELS}"name"\s*:\s*"([^"]{{0,128}})"\s*,\s*{_LABELS}"(?:arguments|parameters)"\s*:\s*(?=\{{)'
_MOST_FALSE_STARTS = 16  # Each false start of a call may be read to the end of the answer, and then again as text.
_ARGUMENTS_START = {"json": r"(?=\{)", "gemma": r"(?=\{)", "python": r"(?=\()"}


class _WholeCall(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    parameters: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)


class _Trimmed:
    """Holds white space back until text follows it, because white space around markup belongs to the format."""

    def __init__(self, sink: Callable[[str], None]) -> None:
        self.has_text = False
        self.skips_line_breaks = False
        self._sink = sink
        self._held = ""

    def add(self, text: str) -> None:
        if self.skips_line_breaks and not self.has_text and not self._held:
            text = text.lstrip("\n")
        if visible := text.rstrip():
            self._sink(self._held + visible)
            self.has_text, self._held = True, ""
        self._held += text[len(visible) :]

    def follow_markup(self) -> None:
        if not self.has_text:
            self._held, self.skips_line_breaks = "", True

    def flush(self) -> None:
        if self._held:
            self._sink(self._held)


class AnswerParser:
    """Markup that turns out not to be a call of an offered function stays text.

    A call inside the reasoning stays reasoning.
    """

    def __init__(self, format: Format, use: ToolUse | None, *, in_reasoning: bool = False) -> None:
        self.in_reasoning = in_reasoning
        self.calls = 0
        self._format, self._use = format, use
        self._functions = {function.name: function for function in use.callable} if use else {}
        self._names = sorted(self._functions, key=len, reverse=True)
        self._scanner = Scanner()
        self._parts: list[Part] = []
        self._text = _Trimmed(lambda text: self._parts.append(Text(text)))
        self._complete_calls = self._held_objects = 0
        self._reader = self._read_answer()

    @property
    def called(self) -> bool:
        """Whether there are calls, and the arguments of all are complete."""
        return 0 < self.calls == self._complete_calls

    def push(self, text: str, *, last: bool) -> list[Part]:
        """Takes the answer's next text, and returns the parts that are now certain."""
        self._scanner.add(text, last=last)
        next(self._reader, None)
        parts, self._parts = self._parts, []
        return parts

    def _read_answer(self) -> Reader[None]:
        format, scanner, calls = self._format, self._scanner, self._format.calls
        if self.in_reasoning or (format.reasoning and (yield from scanner.accept_tag(format.reasoning.open))):
            yield from self._read_reasoning()
        if self._use and calls.is_bare:
            yield from self._read_calls(SPACE + pattern_of(calls.opening))
        openings = [] if calls.is_bare else [calls.opening]
        call_markers = list(map(marker_of, [*openings, *calls.other_openings])) if self._use else []
        # Where the text is a part of its own, more reasoning may follow it.
        later_reasoning = [marker_of(format.reasoning.open)] if format.reasoning and format.content else []
        markers = [
            *later_reasoning,
            *call_markers,
            *map(marker_of, (*(format.content or ()), *filter(None, [format.preamble]), *format.ignored)),
        ]
        while (index := (yield from scanner.until(markers, self._text.add))) is not None:
            if markers[index] not in call_markers:
                yield from scanner.accept(markers[index].pattern)
                if markers[index] in later_reasoning:
                    yield from self._read_reasoning()
            elif not (yield from self._read_calls(markers[index].pattern)):
                self._text.add((yield from scanner.take()))
        if not self.calls:
            self._text.flush()

    def _read_reasoning(self) -> Reader[None]:
        assert self._format.reasoning
        self.in_reasoning, end = True, marker_of(self._format.reasoning.close)
        reasoning = _Trimmed(lambda text: self._parts.append(Reasoning(text)))
        reasoning.follow_markup()
        yield from self._scanner.until([end], reasoning.add)
        yield from self._scanner.accept(end.pattern)
        self.in_reasoning = False
        self._text.follow_markup()

    def _read_calls(self, opening: str) -> Reader[bool]:
        """Reads the calls that start here, and returns whether there were any. If not, it leaves the text unread."""
        scanner, calls, before = self._scanner, self._format.calls, self.calls
        while True:
            scanner.mark()
            count = self.calls
            is_complete = (yield from scanner.accept(opening)) and (yield from self._read_call())
            if self.calls == count:
                scanner.rewind()
                break
            # The rest of the answer cannot be used, so it is skipped.
            if not is_complete or not (self._use and self._use.parallel):
                self._complete_calls += bool(is_complete)
                yield from scanner.until([], len)
                break
            self._complete_calls += 1
            yield from scanner.accept_tag(calls.close)
            if calls.section.close and (yield from scanner.accept_tag(calls.section.close)):
                break
            opening = f"{SPACE}[,;]?{SPACE}{pattern_of(calls.open)}"
        if self.calls > before:
            self._text.follow_markup()
        return self.calls > before

    def _read_call(self) -> Reader[bool]:
        """Reads one call, and returns whether its arguments were complete.

        They are passed on once the call's name is known.
        """
        scanner, calls = self._scanner, self._format.calls
        yield from scanner.accept(rf"{SPACE}(?=\S)")
        if calls.arguments == "object":
            return (yield from self._read_object())
        if not (name := (yield from scanner.accept_word(self._names, calls.name_ends))) or not (
            yield from scanner.accept_tag(calls.after_name)
        ):
            return False
        if calls.arguments == "tags":
            if not (
                yield from scanner.peek(
                    f"{SPACE}(?:{pattern_of(calls.parameter.before_key)}|{pattern_of(calls.close)})"
                )
            ):
                return False
            self._begin(name)
            return (yield from read_tags(scanner, self._add_arguments, calls, self._functions[name]))
        if not (yield from scanner.accept(SPACE + _ARGUMENTS_START[calls.arguments])):
            return False
        self._begin(name)
        if calls.arguments == "json":
            return (yield from read_json(scanner, self._add_arguments))
        return (yield from LiteralReader(scanner, self._add_arguments).read())

    def _read_object(self) -> Reader[bool]:
        """A call that does not start with its name is held until its object closes."""
        scanner = self._scanner
        if (head := (yield from scanner.peek(_OBJECT_HEAD))) and head[1] in self._functions:
            yield from scanner.accept(_OBJECT_HEAD)
            self._begin(head[1])
            is_complete = yield from read_json(scanner, self._add_arguments)
            yield from read_json(scanner, len, depth=1)
            return is_complete
        chars: list[str] = []
        if self._held_objects - self.calls >= _MOST_FALSE_STARTS or not (yield from scanner.peek(r"\{")):
            return False
        self._held_objects += 1
        if not (yield from read_json(scanner, chars.append)):
            return False
        try:
            call = msgspec.json.decode("".join(chars), type=_WholeCall)
        except (msgspec.DecodeError, RecursionError):
            return False
        arguments = next(
            (text for raw in (call.arguments, call.parameters) if (text := bytes(raw)) != b"null" and text), None
        )
        # The mask learns the name too late to hold these arguments to a strict function's schema.
        if call.name not in self._functions or self._functions[call.name].strict:
            return False
        # Without tags, a name alone could well be an answer in JSON.
        if self._format.calls.is_bare if arguments is None else not arguments.startswith(b"{"):
            return False
        self._begin(call.name)
        self._add_arguments(msgspec.json.format(arguments or b"{}", indent=-1).decode())
        return True

    def _begin(self, name: str) -> None:
        self._scanner.unmark()
        self._parts.append(ToolCallDelta(self.calls, "", name, f"call_{secrets.token_hex(12)}"))
        self.calls += 1

    def _add_arguments(self, text: str) -> None:
        if self._parts and isinstance(last := self._parts[-1], ToolCallDelta):
            last.arguments += text
        elif text:
            self._parts.append(ToolCallDelta(self.calls - 1, text))
