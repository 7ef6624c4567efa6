"""How JSON, Python and Gemma spell strings, keys and constants, as lexemes of a grammar."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache

from draftmesh.services.gateway.formats.format import GEMMA_QUOTE
from draftmesh.services.gateway.prompt.lark import SPACE, Lark, either, quoted, regex

_HEX = "[0-9a-fA-F]"
# A pair of surrogates is one character, as JSON Schema counts lengths.
_JSON_CHAR = rf'([^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u([dD][89abAB]{_HEX}{{2}}\\u)?{_HEX}{{4}})'
# The bound keeps a model from padding without end where the mask forbids what it wants to write.
_JSON_SPACE = r"/[ \t\r\n]{0,512}/"
_PYTHON_STRING = r"""/"([^"\\]|\\(?s:.))*"|'([^'\\]|\\(?s:.))*'/"""
_ESCAPABLE = re.compile(r"[^A-Za-z0-9_ -]")


class JsonNotation:
    """JSON with any white space and escapes."""

    space = _JSON_SPACE
    assignment = ":"
    allows_trailing_comma = False

    def __init__(self, lark: Lark) -> None:
        self._lark = lark

    def punctuation(self, mark: str) -> str:
        """Returns the grammar of a comma or an assignment, with the white space around it."""
        return f"{self.space} {quoted(mark)} {self.space}"

    def string(self, least_chars: int = 0, most_chars: int | None = None) -> str:
        return regex(f'"{_JSON_CHAR}{{{least_chars},{"" if most_chars is None else most_chars}}}"')

    def text(self, value: str) -> str:
        """Returns the grammar of the string literals that mean `value`."""
        return _spellings(value, '"')

    def atom(self, value: bool | None) -> str:
        return quoted(json.dumps(value))

    def key(self, name: str) -> str:
        return self.text(name)

    def other_key(self, names: Iterable[str]) -> str:
        return self._except(self.string(), map(self.text, names))

    def _except(self, lexeme: str, excluded: Iterable[str]) -> str:
        return self._lark.lexeme(f"{lexeme} & ~{either(each)}" if (each := list(excluded)) else lexeme)


class FixedJsonNotation(JsonNotation):
    """JSON as `Lark.json` lays it out."""

    space = ""

    def __init__(self, lark: Lark, *, compact: bool) -> None:
        super().__init__(lark)
        self.compact = compact

    def punctuation(self, mark: str) -> str:
        return quoted(mark if self.compact else f"{mark} ")

    def text(self, value: str) -> str:
        return quoted(json.dumps(value, ensure_ascii=False))


class PythonNotation(JsonNotation):
    space = SPACE
    allows_trailing_comma = True

    def string(self, least_chars: int = 0, most_chars: int | None = None) -> str:
        return _PYTHON_STRING

    def text(self, value: str) -> str:
        return either(_spellings(value, quote, is_python=True) for quote in "\"'")

    def atom(self, value: bool | None) -> str:
        return either([super().atom(value), quoted(repr(value))])


class KeywordNotation(PythonNotation):
    """The arguments of a Python call. Their values are in `PythonNotation`."""

    assignment = "="

    def key(self, name: str) -> str:
        return quoted(name)

    def other_key(self, names: Iterable[str]) -> str:
        return self._except(r"""/[^=,{}()\s"']+/""", map(quoted, names))


class GemmaNotation(PythonNotation):
    """Gemma writes bare keys, and strings without escapes between its own quotation marks.

    It also uses Python's strings.
    """

    def string(self, least_chars: int = 0, most_chars: int | None = None) -> str:
        return either([f"{self._lark.literal(GEMMA_QUOTE)} {self._lark.text_through(GEMMA_QUOTE)}", _PYTHON_STRING])

    def text(self, value: str) -> str:
        quote = self._lark.literal(GEMMA_QUOTE)
        return either([f"{quote} {quoted(value)} {quote}", super().text(value)])

    def key(self, name: str) -> str:
        return either([self._bare_key(name), self.text(name)])

    def other_key(self, names: Iterable[str]) -> str:
        names = list(names)
        bare = self._except(r"""/[^:,{}()\s"'<][^:,{}()\n]*/""", map(self._bare_key, names))
        python = self._except(_PYTHON_STRING, (PythonNotation.text(self, name) for name in names))
        own = self._lark.literal(GEMMA_QUOTE)
        return either([bare, python, f"{own} {self._except('/[^<]*/', map(quoted, names))} {own}"])

    def _bare_key(self, name: str) -> str:
        """Another key could go on after a space, so the spaces must be part of this one's lexeme."""
        return self._lark.lexeme(rf"{quoted(name)} /[ \t\r]{{0,64}}/")


def _spellings(value: str, quote: str, *, is_python: bool = False) -> str:
    """Returns the pattern of a string literal in which any character but an ASCII letter, digit, space, `_`
    or `-` may be escaped.
    """
    return regex(quote + _ESCAPABLE.sub(lambda char: _char_spellings(char[0], quote, is_python), value) + quote)


@lru_cache(4096)
def _char_spellings(char: str, quote: str, is_python: bool) -> str:
    units = re.findall("....", char.encode("utf-16-be").hex())
    escapes = {"".join(rf"\u{unit}" for unit in units), json.dumps(char)[1:-1]}
    if is_python:
        escapes |= {ascii(char)[1:-1], rf"\{char}" if char in "\"'" else char}
    elif char == "/":
        escapes.add(r"\/")
    options = [_escape_pattern(escape) for escape in sorted(escapes) if len(escape) > 1]
    if char not in (quote, "\\") and (is_python or char >= " "):
        options.append(rf"\x{{{ord(char):x}}}")
    return f"({'|'.join(options)})"


def _escape_pattern(escape: str) -> str:
    """Returns the pattern of an escape, whose hexadecimal digits may be in either case."""
    pattern = escape.replace("\\", "\\\\")
    return re.sub("[a-f]", lambda digit: f"[{digit[0]}{digit[0].upper()}]", pattern) if len(escape) > 2 else pattern
