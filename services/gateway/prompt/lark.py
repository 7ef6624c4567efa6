"""Writing a grammar in llguidance's dialect of Lark.

llguidance cuts the output into lexemes before it parses them. It takes the longest lexeme that the grammar allows at
that point, and never backtracks. Two alternatives that can start alike must therefore be one lexeme each, up to where
they differ.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby

from draftmesh.services.gateway.formats.format import ANY
from draftmesh.services.gateway.formats.scanner import SPACE as SPACE_PATTERN
from draftmesh.services.gateway.formats.scanner import may_have_space_between, pattern_of
from draftmesh.services.gateway.generation.messages import Json
from draftmesh.shared.wire import MAX_GRAMMAR_CHARS

ANY_TEXT = "/(?s:.*)/"
SPACE = f"/{SPACE_PATTERN}/"
"""The white space that the parser skips around a tag."""
_MOST_WORK_CHARS = 4 * MAX_GRAMMAR_CHARS


class GrammarTooLargeError(Exception):
    pass


class Lark:
    def __init__(self, markup: Mapping[str, int]) -> None:
        """`markup` has the special tokens. A grammar names those by id, and all others are text to it."""
        self.markup = markup
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._count = self._work_chars = 0

    def source(self, start: str, *, any_tokenization: bool = False) -> str:
        """Where only one text can follow, llguidance allows only its usual tokens, unless `any_tokenization` is set."""
        options = ['%llguidance {"no_forcing": true}'] if any_tokenization else []
        if len(source := "\n".join([*options, f"start: {start}", *self._lines])) > MAX_GRAMMAR_CHARS:
            raise GrammarTooLargeError
        return source

    def count_work(self, text: str) -> None:
        """Counts text against a limit on the work, even if a rule has it already.

        A small schema can repeat its parts many times over.
        """
        self._work_chars += len(text)
        if self._work_chars > _MOST_WORK_CHARS:
            raise GrammarTooLargeError

    def new_name(self) -> str:
        """Returns a new rule's name, which may be used before `define` gives it a body."""
        self._count += 1
        return f"r{self._count}"

    def recursive(self, key: str, body: Callable[[], str]) -> str:
        """Returns the name of the one rule with this `key`. Making its `body` may ask for the rule itself."""
        if (key, "recursive") not in self._names:
            self._names[key, "recursive"] = name = self.new_name()
            self.define(name, body())
        return self._names[key, "recursive"]

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str) -> str:
        self.count_work(body)
        if (body, "rule") not in self._names:
            self._names[body, "rule"] = name = self.new_name()
            self.define(name, body)
        return self._names[body, "rule"]

    def lexeme(self, body: str) -> str:
        """Returns a name for `body` as one lexeme. The operators `&` and `~` can be used only in a lexeme."""
        self.count_work(body)
        if ANY_TEXT in body:  # Counting white space at every place in a text would take too many of the lexer's states.
            body = uncounted(body)
        if (body, "lexeme") not in self._names:
            self._names[body, "lexeme"] = name = self.new_name().upper()
            self.define(name, body)
        return self._names[body, "lexeme"]

    def lazy(self, body: str) -> str:
        """Returns a name for `body` as a lexeme that ends at its first match."""
        if (body, "lazy") not in self._names:
            self._names[body, "lazy"] = name = self.new_name()
            self.define(f"{name}[lazy]", self.lexeme(body))
        return self._names[body, "lazy"]

    def pieces(self, text: str) -> list[str]:
        """Cuts `text` around its special tokens."""
        return _pieces(text, self.markup)

    def first_token(self, text: str) -> str | None:
        return next((piece for piece in self.pieces(text) if piece in self.markup), None)

    def literal(self, text: str, tokens: Mapping[str, int] | None = None) -> str:
        """Returns the grammar of exactly `text`.

        Its special tokens, and any of `tokens`, must each be written as that one token.
        """
        ids = {**self.markup, **(tokens or {})}
        return " ".join(f"<[{ids[piece]}]>" if piece in ids else quoted(piece) for piece in _pieces(text, ids))

    def tag(self, literal: str) -> str:
        """Returns the grammar of a format's literal, with any white space that the parser takes inside it,
        and none around it.
        """
        pieces, parts = self.pieces(re.sub(ANY, r"\1", literal).strip()), []
        for place, piece in enumerate(pieces):
            before, after = "".join(pieces[:place]), "".join(pieces[place + 1 :])
            lead = bool(before) and may_have_space_between(before, piece)
            if piece in self.markup:
                parts += [SPACE] * (lead and pieces[place - 1] in self.markup) + [self.literal(piece)]
            else:  # The white space is part of the text's lexeme, since another spelling may go on where this one ends.
                trail = bool(after) and not piece.isspace() and may_have_space_between(piece, after)
                parts.append(regex(SPACE_PATTERN * lead + pattern_of(piece) + SPACE_PATTERN * trail))
        return " ".join(parts)

    def text_through(self, literal: str) -> str:
        """Returns the grammar of any text without special tokens, up to and including the first `literal`."""
        first, *others = self.pieces(literal.strip())
        if first in self.markup:
            return f"{ANY_TEXT} {self.tag(literal)}"
        if not others:
            return self.lazy(f"{ANY_TEXT} {self.tag(first)}")
        # No text can run past a special token, so this lexeme ends there without being lazy.
        return f"{self.lexeme(f'{ANY_TEXT} {self.tag(first)} {SPACE}')} {self.tag(''.join(others))}"

    def tokens(self, without: Iterable[int]) -> str | None:
        """Returns the grammar of any one special token but those in `without`, or None if there is no other."""
        ids = sorted(set(self.markup.values()).difference(without))
        runs = [[i for _, i in run] for _, run in groupby(enumerate(ids), lambda pair: pair[1] - pair[0])]
        return f"<[{','.join(f'{run[0]}-{run[-1]}' for run in runs)}]>" if runs else None

    def json(self, schema: Json, *, compact: bool = False) -> str:
        """Replaces any `x-guidance` in the request's schema, which could turn enforcement off.

        White space is fixed: the model cannot pad, and the text between two values is forced, so it is always drafted.
        """
        space = "" if compact else " "
        layout = {"whitespace_flexible": False, "item_separator": f",{space}", "key_separator": f":{space}"}
        return self.rule("%json " + json.dumps(schema | {"x-guidance": layout}, ensure_ascii=False))


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    return "/" + pattern.replace("/", r"\/") + "/"


def uncounted(body: str) -> str:
    """Returns `body` without the limit on the length of its `SPACE`s."""
    return body.replace(SPACE_PATTERN, r"[ \t\r\n]*")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def _pieces(text: str, tokens: Iterable[str]) -> list[str]:
    found = sorted((token for token in tokens if token in text), key=len, reverse=True)
    return list(filter(None, re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]))
