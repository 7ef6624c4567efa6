"""The grammar of one function's call, in each way of writing arguments."""

import json

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.formats.format import GEMMA_QUOTE, CallFormat, fill
from draftmesh.services.gateway.formats.schemas import (
    alternatives,
    as_list,
    as_schema,
    constants,
    only_values,
    resolved,
    standalone,
    types_of,
    variants,
)
from draftmesh.services.gateway.generation.messages import Json
from draftmesh.services.gateway.generation.tools import Function
from draftmesh.services.gateway.prompt.lark import Lark, quoted

_MOST_DEPTH = 6
_MOST_VALUES = 2000
_NOTES = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment", "$defs", "definitions"}
_STRUCTURE = {"type", "enum", "const", "anyOf", "$ref", "properties", "required", "additionalProperties", "items"}
_INTEGER = "-?(0|[1-9][0-9]*)"
_PYTHON_STRING = r"""/"([^"\\\n]|\\[^u\n]|\\u[0-9a-fA-F]{4})*"|'([^'\\\n]|\\[^u\n]|\\u[0-9a-fA-F]{4})*'/"""

_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}
_JSON_KEY = r'/"[^"\\\x00-\x1f]*"/'
_ANY_KEY = {
    "{}=": r'/\w[\w.-]*/ "="',
    "{}:": r"""/[^:,{}()\s"'<][^:,{}()\n]*/ ":" """,
    '"{}": ': f'{_PYTHON_STRING} ": "',
}


class CallGrammar:
    """llguidance enforces a schema on JSON. For other notations we enforce its structure, and no limits on values."""

    def __init__(self, lark: Lark, calls: CallFormat, function: Function) -> None:
        self._lark, self._calls, self._function = lark, calls, function
        self._root = function.schema
        self._top = resolved(self._root, self._root)
        self._is_gemma = calls.arguments == "gemma"
        self._values = 0
        self._has_any_value = False

    def body(self) -> str:
        """From the name up to the closing tag."""
        lark, calls, name = self._lark, self._calls, self._function.name
        if calls.arguments == "object":
            head = quoted(f'{{"name": "{name}", "{calls.arguments_key}": ')
            return f'{head} {self._json_arguments()} "}}"'
        before, has_index, after = fill(calls.after_name, index="\0").partition("\0")
        ending = f"{lark.literal(before)} {'/[0-9]{1,3}/' * bool(has_index)} {lark.literal(after)}"
        if calls.other_after_names:
            ending = f"({' | '.join([ending, *map(lark.literal, calls.other_after_names)])})"
        head = f"{quoted(name)} {ending}"
        if calls.arguments == "json":
            return f"{head} {self._json_arguments()}"
        if alternatives(self._top):
            self._check({"alternatives at its top": None})
        if calls.arguments == "tags":
            return f"{head} {self._tags()}"
        if self._is_gemma:
            return f"{head} {self._object(self._top, 0)}"
        return f'{head} "(" {self._members(self._top, ("{}=",), ", ", 0)} ")"'

    def _json_arguments(self) -> str:
        """llguidance takes properties only in the schema's order, which would cost a call those that it skipped."""
        properties = as_schema(self._top.get("properties"))
        all_required = all(key in as_list(self._top.get("required")) for key in properties)
        if self._function.strict or all_required or self._top.keys() - _NOTES - _PLAIN_OBJECT:
            return self._json(self._root, {"type": "object"})
        space = "" if self._calls.is_compact else " "
        members = {}
        for key, schema in properties.items():
            head = quoted(f"{json.dumps(key, ensure_ascii=False)}:{space}")
            members[key] = f"{head} {self._json(standalone(schema, self._root), {})}"
        other = f"{_JSON_KEY} {quoted(f':{space}')} {self._json({}, {})}"
        return f'"{{" {self._ordered(members, self._top, f",{space}", other)} "}}"'

    def _json(self, schema: Json, loose: Json) -> str:
        return self._lark.json(schema, compact=self._calls.is_compact, loose=None if self._function.strict else loose)

    def _tags(self) -> str:
        lark, (before_key, before_value, after_value) = self._lark, self._calls.parameter
        members = {}
        for key, schema in self._properties(self._top).items():
            types = types_of(schema, self._root)
            kind = "string" if "string" in types or not types else min(types)
            kinds = types | {"integer", "number"} if types & {"integer", "number"} else types or {kind}
            typed = " | ".join(sorted({lark.literal(fill(before_value, kind=each)) for each in kinds}))
            opening = f"{lark.literal(before_key)} {quoted(key)} ({typed})"
            if kind != "string":
                value = self._json(standalone(schema, self._root), {})
                if "boolean" in types:  # As templates print them.
                    value = f'({value} | "True" | "False")'
                members[key] = f"{opening} {value} {lark.literal(after_value)}"
            elif values := only_values(schema, self._root):
                words = (
                    word for each in values for word in (str(each), each if isinstance(each, str) else json.dumps(each))
                )
                members[key] = (
                    f"{opening} ({' | '.join(map(quoted, dict.fromkeys(words)))}) {lark.literal(after_value)}"
                )
            else:
                for each in variants(schema, self._root):
                    self._check(each)
                members[key] = f"{opening} {lark.text_through(after_value)}"
        opening = f"{lark.literal(before_key)} /[\\w.-]+/ {lark.literal(fill(before_value))}"
        return self._ordered(members, self._top, "", f"{opening} {lark.text_through(after_value)}")

    def _ordered(self, members: dict[str, str], schema: Json, separator: str, unlisted: str) -> str:
        """Required members in their order. Unless the function is strict, the others may stand anywhere.

        `unlisted` is a member with any key. It is allowed if there are no others, or if the schema asks for it.
        """
        lark, required = self._lark, as_list(schema.get("required"))
        names = {key: lark.rule(body) for key, body in members.items()}
        comma = quoted(separator) if separator else ""
        is_open = schema.get("additionalProperties", not members) is not False
        optional = " | ".join([*(name for key, name in names.items() if key not in required), *[unlisted] * is_open])
        if optional and not (self._function.strict and members):
            other = lark.rule(optional)
            needed = [f"{name} ({comma} {other})*" for key, name in names.items() if key in required]
            return f"({other} {comma})* {f' {comma} '.join(needed)}" if needed else f"({other} ({comma} {other})*)?"
        # Built from the back: what may follow once a member was written, and what may come while none was.
        later = first = ""
        for key, name in reversed(names.items()):
            first = lark.rule(f"{name} {later}" if key in required else f"{name} {later} | {first or quoted('')}")
            later = lark.rule(f"({comma} {name}){'' if key in required else '?'} {later}")
        return first

    def _members(self, schema: Json, key_forms: tuple[str, ...], separator: str, depth: int) -> str:
        """Each of `key_forms` is a way to write a key, which takes the place of its braces."""
        properties = self._properties(schema)
        keys = sorted(properties, key=str.lower) if self._is_gemma else list(properties)  # As Gemma's template does.
        members = {}
        for key in keys:
            written = " | ".join(quoted(form.replace("{}", key)) for form in key_forms)
            members[key] = f"({written}) {self._value(properties[key], depth + 1)}"
        return self._ordered(members, schema, separator, f"{_ANY_KEY[key_forms[0]]} {self._any_value()}")

    def _object(self, schema: Json, depth: int) -> str:
        key_forms, separator = (("{}:",), ",") if self._is_gemma else (('"{}": ', "'{}': "), ", ")
        return f'"{{" {self._members(schema, key_forms, separator, depth)} "}}"'

    def _value(self, given: object, depth: int) -> str:
        schema = resolved(given, self._root)
        self._check(schema)
        self._values += 1
        if depth > _MOST_DEPTH or self._values > _MOST_VALUES:
            self._check({"nesting this deep": None})
            return self._any_value()
        if options := alternatives(schema):
            return self._lark.rule(" | ".join(self._value(option, depth + 1) for option in options))
        if (values := constants(schema)) and not any(isinstance(value, dict | list) for value in values):
            return self._lark.rule(" | ".join(map(self._constant, values)))
        types = sorted(types_of(schema, self._root))
        return (
            self._lark.rule(" | ".join(self._of_type(kind, schema, depth) for kind in types))
            if types
            else self._any_value()
        )

    def _of_type(self, kind: str, schema: Json, depth: int) -> str:
        match kind:
            case "string" if self._is_gemma:
                return f"{self._lark.literal(GEMMA_QUOTE)} {self._lark.text_through(GEMMA_QUOTE)}"
            case "string":
                return _PYTHON_STRING
            case "integer":
                return f"/{_INTEGER}/"
            case "number":
                return rf"/{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]{{1,2}})?/"
            case "boolean":
                return f"{self._constant(True)} | {self._constant(False)}"
            case "array":
                has_one_kind = "items" in schema and "prefixItems" not in schema
                item = self._value(schema["items"], depth + 1) if has_one_kind else self._any_value()
                return f'"[" ({item} ({quoted("," if self._is_gemma else ", ")} {item})*)? "]"'
            case "object":
                return self._object(schema, depth)
        return self._constant(None)

    def _constant(self, value: object) -> str:
        if not self._is_gemma:
            return " | ".join(map(quoted, {repr(value): None, json.dumps(value, ensure_ascii=False): None}))
        quote = self._lark.literal(GEMMA_QUOTE)
        return f"{quote} {quoted(value)} {quote}" if isinstance(value, str) else quoted(json.dumps(value))

    def _any_value(self) -> str:
        if not self._has_any_value:  # Every function defines it alike.
            self._has_any_value = True
            kinds = ("string", "number", "boolean", "null", "array", "object")
            self._lark.define("value", " | ".join(self._of_type(kind, {}, 0) for kind in kinds))
        return "value"

    def _properties(self, schema: Json) -> Json:
        self._check(schema)
        return as_schema(schema.get("properties"))

    def _check(self, schema: Json) -> None:
        if self._function.strict and (unknown := schema.keys() - _NOTES - _STRUCTURE):
            cause = f"the strict `{self._function.name}` has {min(unknown):.60}"
            message = f"`tools` cannot be enforced in this model's format: {cause}."
            raise DraftmeshError(message, param="tools")
