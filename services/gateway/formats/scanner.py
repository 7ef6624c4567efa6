"""Reading text that arrives in pieces.

A reader is a generator, which yields whenever it needs more text. It never decides on a match that more text could
change, so its result cannot depend on where the pieces end.
"""

from collections.abc import Callable, Generator, Sequence
from functools import cache
from typing import NamedTuple, TypeVar

import regex

from draftmesh.services.gateway.formats.format import ANY

Result = TypeVar("Result")
Reader = Generator[None, None, Result]
Sink = Callable[[str], object]

SPACE = r"[ \t\r\n]{0,64}"
AT_END = "\uffff"
"""Stands for the end of the whole text in a pattern. Until the end comes, it is a character that a match waits for."""
_SLOTS = {"{index}": "[0-9]{1,9}", "{id}": "[0-9A-Za-z]{1,32}", "{type}": "([a-z]{1,9})", "{string}": "(true|false)"}
_PARTS = regex.compile(rf"{ANY}|\{{(?:index|id|type|string)\}}|\s+|.", regex.DOTALL)


class Marker(NamedTuple):
    """A pattern that starts with one of `first`, and whose match cannot grow once it is complete."""

    first: str
    pattern: str


@cache
def pattern_of(literal: str) -> str:
    """Returns a pattern for the literal without its outer white space.

    The pattern takes any amount of white space between two tags, and wherever the literal has some.
    """
    pattern, last = "", ""
    for match in _PARTS.finditer(literal.strip()):
        part = match[0]
        if match[1] is not None:
            pattern += r"(?s:.{0,64}?)"
        else:
            space = SPACE if last and may_have_space_between(last, part) else ""
            pattern += "" if part.isspace() else space + _SLOTS.get(part, regex.escape(part))
        last = part
    return pattern


def may_have_space_between(before: str, after: str) -> bool:
    """Whether white space may stand between these two parts of a literal."""
    is_between_tags = before.endswith((">", "]", "{index}")) and after.startswith(("<", "[", "{"))
    return is_between_tags or before[-1].isspace() or after[0].isspace()


def marker_of(literal: str) -> Marker:
    return Marker(literal.lstrip()[0], pattern_of(literal))


_compiled = cache(regex.compile)


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._mark: int | None = None
        self._has_ended = False

    def add(self, text: str, *, last: bool) -> None:
        read = self._at if self._mark is None else self._mark
        self._text, self._at, self._has_ended = self._text[read:] + text, self._at - read, last
        self._mark = None if self._mark is None else 0

    def mark(self) -> None:
        self._mark = self._at

    def unmark(self) -> None:
        self._mark = None

    def rewind(self) -> None:
        self._at, self._mark = self._at if self._mark is None else self._mark, None

    def take(self) -> Reader[str]:
        """Reads and returns the next character, or "" at the end."""
        while self._at == len(self._text) and not self._has_ended:
            yield
        char = self._text[self._at : self._at + 1]
        self._at += len(char)
        return char

    def peek(self, pattern: str) -> Reader["regex.Match[str] | None"]:
        while not self._has_ended:
            if not (match := _compiled(pattern).match(self._text, self._at, partial=True)) or not match.partial:
                return match
            yield
        return _compiled(pattern.replace(AT_END, r"\Z")).match(self._text, self._at)

    def accept(self, pattern: str) -> Reader["regex.Match[str] | None"]:
        if match := (yield from self.peek(pattern)):
            self._at = match.end()
        return match

    def accept_tag(self, literal: str) -> Reader[bool]:
        """Reads the literal, and any white space before it, if it is next."""
        return not literal.strip() or bool((yield from self.accept(SPACE + pattern_of(literal))))

    def accept_word(self, words: Sequence[str], ends: str) -> Reader[str | None]:
        """Reads and returns the first of `words` that is next and has one of the characters of `ends` after it."""
        for word in words:
            while not self._has_ended and word.startswith(self._text[self._at : self._at + len(word) + 1]):
                yield
            after = self._text[self._at + len(word) : self._at + len(word) + 1]
            if self._text.startswith(word, self._at) and after in ends:
                self._at += len(word)
                return word
        return None

    def until(self, markers: Sequence[Marker], sink: Sink) -> Reader[int | None]:
        """Passes text to `sink` until a marker is next, and returns that marker's index, or None at the end."""
        firsts = _compiled(
            f"[{regex.escape(''.join(sorted({marker.first for marker in markers})))}]" if markers else "(?!)"
        )
        while True:
            found = firsts.search(self._text, self._at)
            start, self._at = self._at, found.start() if found else len(self._text)
            if start < self._at:
                sink(self._text[start : self._at])
            if found:
                for index, marker in enumerate(markers):
                    if (yield from self.peek(marker.pattern)):
                        return index
                sink((yield from self.take()))
            elif self._has_ended:
                return None
            else:
                yield
