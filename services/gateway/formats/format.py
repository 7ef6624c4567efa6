"""An answer's format, as the literals that the parser, the grammar and the writer all work from.

White space in a literal is what the model writes; the parser takes more or less. A literal may hold these:

    {any}     a few characters that the parser skips, and that are never written
    {any:X}   the same, where X is written
    {index}   the call's number
    {id}      the call's id, which the parser skips
    {type}    the JSON type of a parameter's value
    {string}  true or false: whether that type is string
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

ANY = r"\{any:?([^}]*)\}"
GEMMA_QUOTE = '<|"|>'
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class Tags(NamedTuple):
    open: str
    close: str


class ParameterTags(NamedTuple):
    before_key: str
    before_value: str
    after_value: str


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A call is `open`, the name, `after_name`, the arguments and `close`."""

    arguments: Literal["object", "json", "tags", "gemma", "python"]
    """The notation of the arguments. With "object", one JSON object holds both the name and the arguments."""
    open: str = ""
    after_name: str = ""
    close: str = ""
    separator: str = ""
    section: Tags = Tags("", "")  # noqa: RUF009
    """The tags around all of an answer's calls."""
    other_openings: tuple[str, ...] = ()
    """What the model may write in place of `opening`."""
    other_after_names: tuple[str, ...] = ()
    """Further spellings of `after_name` that a grammar allows."""
    parameter: ParameterTags = ParameterTags("", "", "")  # noqa: RUF009
    arguments_key: str = "arguments"
    has_id: bool = False
    """Whether the model writes an "id" beside the name and the arguments."""
    is_compact: bool = False
    """Whether the model writes JSON without spaces."""
    parallel: bool = True

    @property
    def opening(self) -> str:
        return self.section.open + self.open

    @property
    def is_bare(self) -> bool:
        """Whether no tag sets a call apart from text. Such a call counts only at the start of an answer."""
        return self.opening in ("", "[")

    @property
    def name_ends(self) -> str:
        """The characters at which a function's name ends. If any other follows a name, the two make another name."""
        return ' \t\r\n{([<>"' + fill(self.after_name)[:1]

    def literals(self) -> Iterator[str]:
        yield from (self.open, self.after_name, self.close, *self.section, *self.parameter)
        yield from (*self.other_openings, *self.other_after_names)
        if self.arguments == "gemma":
            yield GEMMA_QUOTE

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        """Spells the calls as the model would. Each call is a name and its arguments."""
        written = (fill(self.open) + self._body(*call, index) + self.close for index, call in enumerate(calls))
        return self.section.open + self.separator.join(written) + self.section.close

    def _body(self, name: str, arguments: dict[str, Any], index: int) -> str:
        if self.arguments == "object":
            return self._json({"name": name, self.arguments_key: arguments})
        head = name + fill(self.after_name, index=index)
        if self.arguments == "json":
            return head + self._json(arguments)
        if self.arguments == "gemma":
            return head + _gemma(arguments)
        if self.arguments == "python":
            return f"{head}({', '.join(f'{key}={self._python(value)}' for key, value in arguments.items())})"
        before_key, before_value, after_value = self.parameter
        return head + "".join(
            before_key
            + key
            + fill(before_value, kind=_TYPES.get(type(value), "null"))
            + (value if isinstance(value, str) else self._json(value))
            + after_value
            for key, value in arguments.items()
        )

    def _json(self, value: object) -> str:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":") if self.is_compact else None)

    def _python(self, value: object) -> str:
        return self._json(value) if isinstance(value, str) else repr(value)


@dataclass(frozen=True, kw_only=True)
class Format:
    calls: CallFormat
    reasoning: Tags | None = None
    content: Tags | None = None
    """The tags around the answer's text, in a format that marks it up as it does reasoning and calls."""
    preamble: str = ""
    """What opens, in place of `content.open`, a text that a call follows."""
    ignored: tuple[str, ...] = ()
    """Further markup that is no part of the text."""

    def text_literals(self) -> list[str]:
        return [*(self.reasoning or ()), *(self.content or ()), *filter(None, [self.preamble]), *self.ignored]


def fill(literal: str, *, index: int | str = 0, kind: str = "string") -> str:
    literal = re.sub(ANY, r"\1", literal)
    for name, value in {"index": str(index), "type": kind, "string": str(kind == "string").lower()}.items():
        literal = literal.replace(f"{{{name}}}", value)
    return literal


def _gemma(value: object) -> str:
    if isinstance(value, dict):
        return (
            "{"
            + ",".join(
                f"{key}:{_gemma(member)}" for key, member in sorted(value.items(), key=lambda item: item[0].lower())
            )
            + "}"
        )
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}" if isinstance(value, str) else json.dumps(value)
