"""Writing a grammar in llguidance's dialect of Lark, one rule on each line."""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import groupby

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.generation.messages import Json

ANY_TEXT = "/(?s:.*)/"


class Lark:
    def __init__(self, markup: Mapping[str, int]) -> None:
        """`markup` has the tokens that are not text to llguidance."""
        self.markup = markup
        self.fallbacks: dict[str, list[str]] = {}
        self._names: dict[tuple[str, str], str] = {}
        self._lines: dict[str, None] = {}

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, *, lazy: bool = False) -> str:
        """A name for `body`. A lazy one is a single lexeme, which ends as early as it can."""
        if (key := (body, "[lazy]" * lazy)) not in self._names:
            self._names[key] = f"rule_{len(self._names)}"
            if lazy:
                self.define(self._names[key].upper(), body)
            self.define(self._names[key] + key[1], self._names[key].upper() if lazy else body)
        return self._names[key]

    def define(self, name: str, body: str) -> None:
        self._lines[f"{name}: {body}"] = None

    def pieces(self, text: str) -> list[str]:
        """`text`, cut around its markup tokens."""
        tokens = sorted((token for token in self.markup if token in text), key=len, reverse=True)
        return list(filter(None, re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]))

    def literal(self, text: str) -> str:
        return " ".join(
            f"<[{self.markup[piece]}]>" if piece in self.markup else quoted(piece) for piece in self.pieces(text)
        )

    def free_text(self, without: Iterable[int], text: str = ANY_TEXT, *, last: str | None = None) -> str:
        """Runs of `text` between any markup tokens but these. With `last`, that takes the last run's place."""
        ids = sorted(set(self.markup.values()).difference(without))
        runs = [[i for _, i in run] for _, run in groupby(enumerate(ids), lambda pair: pair[1] - pair[0])]
        name = self._names.setdefault((text, "terminal"), f"TEXT_{len(self._names)}")
        self.define(name, text)
        tokens = ",".join(f"{run[0]}-{run[-1]}" for run in runs)
        return f"({name} <[{tokens}]>)* {last or name}" if runs else last or name

    def text_through(self, end: str) -> str:
        """Text without markup tokens, and then `end`, which the text does not hold."""
        pieces = self.pieces(end)
        if not any(piece in self.markup for piece in pieces):
            return self.rule(f"{ANY_TEXT} {quoted(end)}", lazy=True)
        # The text also takes in what comes before the first token.
        return f"{ANY_TEXT} {self.literal(end if pieces[0] in self.markup else end.removeprefix(pieces[0]))}"

    def json(self, schema: Json, *, compact: bool = False, loose: Json | None = None) -> str:
        """With `loose`, what cannot be enforced is left out, and as a last resort that schema is used."""
        if _names_a_large_integer(schema):
            return self._large_integers(schema, compact, loose)
        name = self.rule(_json(schema, compact))
        if loose is not None:
            self.fallbacks[name] = [_json(schema, compact, lenient=True), _json(loose, compact)]
        return name

    def _large_integers(self, schema: Json, compact: bool, loose: Json | None) -> str:
        """llguidance would round them to doubles. They can be spelled out only where they are the whole value."""
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        rest = schema.keys() - {"title", "description", "$schema", "$defs", "const" if "const" in schema else "enum"}
        if schema.get("type") in ("integer", "number") and all(type(value) is int for value in values or ()):
            rest -= {"type"}
        if isinstance(values, list) and not rest:
            separators = (",", ":") if compact else None
            spellings = (json.dumps(value, ensure_ascii=False, separators=separators) for value in values)
            return self.rule(" | ".join(map(quoted, spellings)))
        if loose is not None:
            return self.json(loose, compact=compact)
        raise DraftmeshError(
            "The schema cannot be enforced: inside another value, an integer of `const` or `enum` must lie within "
            "2**53 of zero; make it a string."
        )


def _names_a_large_integer(value: object, *, is_constant: bool = False) -> bool:
    if isinstance(value, dict):
        return any(
            _names_a_large_integer(member, is_constant=is_constant or key in ("const", "enum"))
            for key, member in value.items()
        )
    if isinstance(value, list):
        return any(_names_a_large_integer(item, is_constant=is_constant) for item in value)
    return is_constant and isinstance(value, int) and abs(value) > 2**53


def quoted(text: str) -> str:
    return json.dumps(text)


def _json(schema: Json, compact: bool, *, lenient: bool = False) -> str:
    """Replaces any `x-guidance` in the request's schema, which could turn enforcement off.

    White space is fixed: the model cannot pad, and the text between two values is forced, so it is always drafted.
    """
    space = "" if compact else " "
    layout = {
        "whitespace_flexible": False,
        "item_separator": f",{space}",
        "key_separator": f":{space}",
        "lenient": lenient,
    }
    return "%json " + json.dumps(schema | {"x-guidance": layout}, ensure_ascii=False)
