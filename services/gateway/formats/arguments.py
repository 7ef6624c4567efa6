"""Readers of a call's arguments. Each passes them on as JSON while they arrive, and says whether they were complete."""

import json
import math
from contextlib import suppress

import msgspec
import regex

from draftmesh.services.gateway.formats.format import GEMMA_QUOTE, CallFormat
from draftmesh.services.gateway.formats.scanner import AT_END, SPACE, Marker, Reader, Scanner, Sink, pattern_of
from draftmesh.services.gateway.formats.schemas import forbids_parameter, parameter_types, type_of
from draftmesh.services.gateway.generation.messages import MAX_DEPTH
from draftmesh.services.gateway.generation.tools import Function

_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_ESCAPE = r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5}|[0-7]{3}|[0-7]{1,2}(?=[^0-7])|[^uxU0-7])"


def read_json(scanner: Scanner, sink: Sink, depth: int = 0) -> Reader[bool]:
    """Passes a JSON object on as it is written.

    With a `depth`, it reads the rest of an object that is open that deep.
    """
    in_string = is_escaped = False
    while char := (yield from scanner.take()):
        sink(char)
        if is_escaped:
            is_escaped = False
        elif char == '"':
            in_string = not in_string
        elif in_string:
            is_escaped = char == "\\"
        elif not (depth := depth + (char == "{") - (char == "}")):
            return True
    return False


def read_tags(scanner: Scanner, sink: Sink, calls: CallFormat, function: Function) -> Reader[bool]:
    """Values are bare text, so the schema says which are strings. Only the line breaks of the tags are dropped."""
    before_key, before_value, after_value = calls.parameter
    opening, closing, schema = pattern_of(before_key), pattern_of(calls.close), function.schema
    line_break = "\n?" if after_value.startswith("\n") else ""
    # A value may quote its closing tag, so that counts only before the next tag. Models also forget the last one.
    ending = (
        rf"{line_break}(?:{pattern_of(after_value)}(?={SPACE}(?:{opening}|{closing}))|(?={closing}{SPACE}{AT_END}))"
    )
    ends = [Marker(first, ending) for first in {after_value[0], after_value.lstrip()[0], calls.close.lstrip()[0]}]
    # If the model closes a call too early, the mask has it add the required parameters behind the closing tag.
    head = rf"(?:{SPACE}{closing})?{SPACE}{opening}([^\n<>]{{1,256}}?){pattern_of(before_value)}"
    separator = "{"
    while key := (yield from scanner.accept(head)):
        name, *hint = (group.strip() for group in key.groups())
        if before_value.endswith("\n"):
            yield from scanner.accept("\n")
        # After a string, the mask cannot keep a forbidden parameter out, so the parser drops it.
        if function.strict and forbids_parameter(name, schema):
            is_complete = (yield from scanner.until(ends, len)) is not None
        else:
            sink(f"{separator}{_dumped(name)}: ")
            separator = ", "
            is_complete = yield from _read_bare_value(scanner, sink, ends, _hinted(parameter_types(name, schema), hint))
        if not is_complete:
            return False
        yield from scanner.accept(ending)
    if not (yield from scanner.peek(SPACE + closing)):
        return False
    sink("{}" if separator == "{" else "}")
    return True


def _hinted(types: set[str], hint: list[str]) -> set[str]:
    """Some formats say in the tag whether the value is a string. That decides where the schema allows both."""
    if not hint:
        return types
    if hint[0] in ("true", "string"):
        return {"string"} if "string" in types or not types else types
    return types - {"string"} or types


def _read_bare_value(scanner: Scanner, sink: Sink, ends: list[Marker], types: set[str]) -> Reader[bool]:
    if types - {"null"} == {"string"} and not (
        "null" in types and (yield from scanner.peek(f"(?:null|None){ends[0].pattern}"))
    ):
        sink('"')
        if (yield from scanner.until(ends, lambda text: sink(_escaped(text)))) is None:
            return False
        sink('"')
        return True
    pieces: list[str] = []
    if (yield from scanner.until(ends, pieces.append)) is None:
        return False
    sink(_dumped(_typed("".join(pieces), types)))
    return True


class LiteralReader:
    """Reads Python's keyword arguments, and Gemma's objects with their bare keys and their own quotation mark."""

    def __init__(self, scanner: Scanner, sink: Sink) -> None:
        self._scanner, self._sink = scanner, sink

    def read(self) -> Reader[bool]:
        if (yield from self._scanner.accept(rf"{SPACE}\(")):
            return (yield from self._items(")", "=", 1))
        return (yield from self._value(0))

    def _value(self, depth: int) -> Reader[bool]:
        accept = self._scanner.accept
        if quote := (yield from self._quote()):
            return (yield from self._string(quote))
        if bracket := (yield from accept(rf"{SPACE}([\[{{])")):
            return depth < MAX_DEPTH and (
                yield from self._items(*(("]", "") if bracket[1] == "[" else ("}", ":")), depth + 1)
            )
        if not (atom := (yield from accept(r"[^,\]})]{1,256}(?=[,\]})])"))):
            return False
        self._sink(_dumped(_typed(atom[0].strip(), set())))
        return True

    def _items(self, closing: str, assignment: str, depth: int) -> Reader[bool]:
        accept, separator = self._scanner.accept, ""
        self._sink("{" if assignment else "[")
        while not (yield from accept(rf"{SPACE}(?:,{SPACE})?\{closing}")):
            if separator and not (yield from accept(f"{SPACE},")):
                return False
            self._sink(separator)
            separator = ", "
            if (assignment and not (yield from self._key(assignment))) or not (yield from self._value(depth)):
                return False
        self._sink("}" if assignment else "]")
        return True

    def _key(self, assignment: str) -> Reader[bool]:
        if quote := (yield from self._quote()):
            if not (yield from self._string(quote)):
                return False
        elif bare := (yield from self._scanner.accept(rf"[^{assignment},{{}}()]{{1,256}}(?={assignment})")):
            self._sink(_dumped(bare[0].strip()))
        else:
            return False
        self._sink(": ")
        return bool((yield from self._scanner.accept(SPACE + assignment)))

    def _quote(self) -> Reader[str | None]:
        found = yield from self._scanner.accept(f"""{SPACE}({regex.escape(GEMMA_QUOTE)}|"|')""")
        return found[1] if found else None

    def _string(self, quote: str) -> Reader[bool]:
        markers = [Marker(quote[0], regex.escape(quote)), *([] if quote == GEMMA_QUOTE else [Marker("\\", _ESCAPE)])]
        self._sink('"')
        while (index := (yield from self._scanner.until(markers, lambda text: self._sink(_escaped(text))))) is not None:
            found = yield from self._scanner.accept(markers[index].pattern)
            if not index or not found:
                self._sink('"')
                return True
            self._sink(_json_escape(found[0]))
        return False


def _json_escape(escape: str) -> str:
    """Translates one of Python's escapes to JSON. As in Python, a backslash that starts no escape is kept."""
    if escape[1] in '"\\bfnrtu':
        return escape
    if escape[1] in "'av01234567" or len(escape) > 2:
        return _escaped(escape.encode().decode("unicode_escape").encode(errors="replace").decode())
    return _escaped(escape)


def _typed(text: str, types: set[str]) -> object:
    """Returns the JSON value that `text` spells.

    It stays a string if it spells none, or if only a string fits `types`.
    """
    value = _CONSTANTS.get(text.strip().lower(), text)
    with suppress(msgspec.DecodeError, RecursionError):
        value = msgspec.json.decode(text)
    if isinstance(value, str) or (isinstance(value, float) and not math.isfinite(value)):
        return text
    fits = type_of(value) in types or (type_of(value) == "integer" and "number" in types)
    return value if fits or "string" not in types else text


def _dumped(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _escaped(text: str) -> str:
    return _dumped(text)[1:-1]
