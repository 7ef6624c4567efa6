"""The grammar of an answer's calls, from the first one's name on."""

import re

from draftmesh.services.gateway.formats.format import CallFormat
from draftmesh.services.gateway.formats.schemas import as_list, resolved
from draftmesh.services.gateway.formats.tools import ToolUse
from draftmesh.services.gateway.generation.messages import MAX_CALLS
from draftmesh.services.gateway.generation.tools import Function
from draftmesh.services.gateway.prompt.lark import SPACE, Lark, either, quoted, regex, uncounted
from draftmesh.services.gateway.prompt.notations import (
    FixedJsonNotation,
    GemmaNotation,
    JsonNotation,
    KeywordNotation,
    PythonNotation,
)
from draftmesh.services.gateway.prompt.tag_grammar import tagged_arguments
from draftmesh.services.gateway.prompt.value_grammar import Demand, ValueGrammar

_COMMA, _COLON = f'{SPACE} "," {SPACE}', f'{SPACE} ":" {SPACE}'
_ARGUMENTS_KEY = '/"(arguments|parameters)"/'
_TYPE = rf'"\"type\"" {_COLON} "\"function\""'
_LABEL = rf'({_TYPE} | "\"id\"" {_COLON} /"[^"\\\x00-\x1f]{{0,128}}"/)'
_MOST_CHECKED_AT_ONCE = 32  # Arguments that come before their name are parsed for every function at the same time.


class CallGrammar:
    """Writes the rules of the calls. `demand` says how much of their schemas is enforced for the functions that are not
    strict.

    Unless a call is required, the model may also name a function that was not offered. The mask then allows any text,
    so that it cannot turn this name into another, and the parser passes the call on as text.
    """

    def __init__(self, lark: Lark, calls: CallFormat, use: ToolUse, demand: Demand) -> None:
        self._lark, self._calls, self._use = lark, calls, use
        self.is_parallel = use.parallel and calls.parallel
        self._is_object = calls.arguments == "object"
        # A call's object may also have a "type" and an "id". A small model that is made to call loses its way in
        # those, so then it gets only the one that its format has a use for.
        has_labels = not use.required or calls.has_id
        labels = f"({_LABEL} {_COMMA}){{0,2}}" if has_labels else ""
        self._name_key = rf'{labels or f"({_TYPE} {_COMMA})?"} "\"name\"" {_COLON}'
        self._arguments_key = f"{labels} {_ARGUMENTS_KEY}"
        self._object_end = f'{f"({_COMMA} {_LABEL}){{0,2}}" * has_labels} {SPACE} "}}"'
        self._values = {function.name: self._value_grammar(function, demand) for function in use.callable}
        self._arguments = {name: self._arguments_of(values) for name, values in self._values.items()}
        # Kimi writes its calls with or without "functions." before the name.
        namespace = re.search(r"\w+\.$", calls.open)
        self._namespace = f"{quoted(namespace[0])}?" if namespace else ""

    @property
    def first_mark(self) -> str:
        """The grammar of what the parser must see after an opening tag before it takes that tag for the
        start of a call.
        """
        return f'{SPACE * bool(self._calls.opening)} "{{"' if self._is_object else ""

    def offered(self) -> str:
        """Returns the grammar of calls of offered functions, from behind `first_mark` to the end of their section."""
        return f"{self._call()} {self._later_calls()} {self._section_end()}"

    def unknown(self) -> str:
        """Returns the grammar of any calls of offered functions and then an unknown name, from behind `first_mark`."""
        name = self._unknown_name()
        return f"({self._call()} {self._later_calls()} {self._next_opening()})? {name}" if self._has_section else name

    def bare_head(self) -> str:
        """Returns a lexeme for the start of any call that has no opening tag, up to where it cannot be text
        any more.
        """
        return self._bare_head(either(map(self._name, self._values)))

    def bare(self) -> str:
        """Returns the grammar of calls without an opening tag.

        Each call's start is one lexeme, since text can start the same way.
        """
        lark, rest = self._lark, self._object_arguments if self._is_object else self._arguments.__getitem__
        call = lark.rule(
            either(f"{lark.lexeme(self._bare_head(self._name(each)))} {rest(each)}" for each in self._values)
        )
        if not self._has_section:
            return call
        unknown = f"{self._next_opening()} {self._unknown_name()}"
        return f"{call} {self._later_calls()} ({self._section_end()} | {unknown})"

    @property
    def _has_section(self) -> bool:
        """Whether one pair of tags holds all calls.

        Otherwise each call has its own opening, and the answer's grammar repeats them.
        """
        return bool(self._calls.section.close) and self.is_parallel

    def _section_end(self) -> str:
        return f"{SPACE} {self._lark.tag(close)}" if (close := self._calls.section.close) else ""

    def _later_calls(self) -> str:
        return f"({self._next_opening()} {self._call()}){{0,{MAX_CALLS - 1}}}" if self._has_section else ""

    def _next_opening(self) -> str:
        separator = self._calls.separator.strip()
        marks = separator and quoted(separator), self._lark.tag(self._calls.open)
        return " ".join([*(f"{SPACE} {mark}" for mark in marks if mark), self.first_mark])

    def _call(self) -> str:
        lark, calls = self._lark, self._calls
        if self._is_object:
            named = either(f"{self._name(name)} {self._after_object_name(name)}" for name in self._values)
            body = either([f"{self._name_key} {named}", *self._name_last()])
        else:
            spellings = [lark.tag(each) for each in (calls.after_name, *calls.other_after_names)]
            after_name = lark.rule(f"{SPACE} {either(spellings)}") if calls.after_name else ""
            space = "" if calls.arguments == "tags" else SPACE
            opening = '"("' if calls.arguments == "python" else ""
            body = either(
                f"{self._name(name)} {after_name} {space} {opening} {self._arguments[name]}" for name in self._values
            )
        closing = f"{SPACE} {lark.tag(calls.close)}" if calls.close and calls.arguments != "tags" else ""
        return lark.rule(f"{SPACE} {body} {closing}")

    def _name(self, name: str) -> str:
        return self._lark.lexeme(quoted(f'"{name}"') if self._is_object else f"{self._namespace} {quoted(name)}")

    def _unknown_name(self) -> str:
        ends = "".join(rf"\x{ord(char):02x}" if char.isascii() else char for char in self._calls.name_ends)
        any_name = '/"[^"]*"/' if self._is_object else regex(rf"[^ \t\r\n][^{ends}]*")
        name = self._lark.lexeme(f"{any_name} & ~{either(map(self._name, self._values))}")
        return f"{SPACE} {self._name_key if self._is_object else ''} {name}"

    def _bare_head(self, name: str) -> str:
        start = f"{SPACE} /[,;]/? {SPACE} {self._lark.tag(self._calls.opening)} {self.first_mark} {SPACE}"
        if self._is_object:
            return uncounted(f"{start} {self._name_key} {name} {_COMMA} {self._arguments_key}")
        return uncounted(f'{start} {name} {SPACE} "("')

    def _after_object_name(self, name: str) -> str:
        with_arguments = f"{_COMMA} {self._arguments_key} {self._object_arguments(name)}"
        values = self._values[name]
        is_needed = (
            values.is_strict or self._calls.is_bare or as_list(resolved(values.root, values.root).get("required"))
        )
        return self._lark.rule(with_arguments if is_needed else f"{with_arguments} | {self._object_end}")

    def _object_arguments(self, name: str) -> str:
        return self._lark.rule(f"{_COLON} {self._arguments[name]} {self._object_end}")

    def _name_last(self) -> list[str]:
        """Returns the grammars of calls whose arguments come before the name.

        The parser refuses those for a strict function.
        """
        names = [name for name, values in self._values.items() if not values.is_strict]
        head = f"{self._arguments_key} {_COLON}"
        if not names:
            return []
        if self._use.required and len(names) <= _MOST_CHECKED_AT_ONCE:
            pairs = [(self._arguments[name], self._name(name)) for name in names]
        else:
            anything = self._arguments_of(self._value_grammar(Function("any"), Demand.NOTHING))
            pairs = [(anything, either(map(self._name, names)) if self._use.required else '/"[^"]*"/')]
        return [f"{head} {arguments} {_COMMA} {self._name_key} {name} {self._object_end}" for arguments, name in pairs]

    def _value_grammar(self, function: Function, demand: Demand) -> ValueGrammar:
        lark, calls = self._lark, self._calls
        notation: JsonNotation
        if calls.arguments in ("gemma", "python"):
            notation = GemmaNotation(lark) if calls.arguments == "gemma" else PythonNotation(lark)
        else:
            notation = FixedJsonNotation(lark, compact=calls.is_compact) if function.strict else JsonNotation(lark)
        demand = Demand.STRICT if function.strict else demand
        return ValueGrammar(lark, notation, function.schema, demand, f"the strict `{function.name}`", "tools")

    def _arguments_of(self, values: ValueGrammar) -> str:
        """Returns the grammar of one function's arguments.

        Python's arguments start behind their opening parenthesis, because `bare_head` takes that. Tagged arguments
        include the call's closing tag.
        """
        if self._calls.arguments == "tags":
            return tagged_arguments(self._lark, self._calls, values)
        if self._calls.arguments == "python":
            return values.keywords(KeywordNotation(self._lark))
        return values.value(values.root)
