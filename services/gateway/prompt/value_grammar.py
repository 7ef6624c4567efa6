"""The values that a JSON schema allows, as rules of a grammar.

Under `Demand.STRICT`, all that the grammar allows is valid. Under the other demands, all that is valid is allowed, in
any order and spelling: a keyword that cannot be held to that is left out.
"""

from decimal import Decimal
from enum import Enum
from typing import Any, NoReturn

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.formats.schemas import (
    JSON_TYPES,
    alternatives,
    as_list,
    as_schema,
    constants,
    declared_types,
    limits_of,
    lost_in_merging,
    merged,
    properties_of,
    resolved,
    simplified,
    standalone,
    type_of,
)
from draftmesh.services.gateway.generation.messages import Json
from draftmesh.services.gateway.prompt import number_grammar as numbers
from draftmesh.services.gateway.prompt.lark import Lark, either, quoted
from draftmesh.services.gateway.prompt.member_order import in_any_order, in_order
from draftmesh.services.gateway.prompt.notations import FixedJsonNotation, GemmaNotation, JsonNotation

_MOST_PROPERTIES = 256  # With more properties, llguidance has too many candidates for the next key.
_MOST_CONSTANTS = 1000
_MOST_COUNT = 4096  # Each item or character that is counted takes a state of the lexer, or a rule.
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_STRUCTURE = {"type", "enum", "const", "anyOf", "properties", "required", "additionalProperties", "items"}
_ENFORCED = _STRUCTURE | _BOUNDS | {"minItems", "maxItems"}


class Demand(Enum):
    NOTHING = "Any arguments will do."
    SHAPE = "Keys, types and constants must fit. A number or string past its limit is passed on, not made another."
    LIMITS = "The bounds of numbers, and the lengths of arrays and of strings in JSON, must hold too."
    STRICT = "Every keyword is enforced, or the schema is refused."


class ValueGrammar:
    """Writes the rules of one schema. `subject` names the schema in an error, and `param` is its request field."""

    def __init__(self, lark: Lark, notation: JsonNotation, root: Json, demand: Demand, subject: str, param: str):
        self.root = {"type": "object"} if demand is Demand.NOTHING else simplified(root)
        self.is_strict = demand is Demand.STRICT
        self._lark, self._notation = lark, notation
        self._holds_limits = demand in (Demand.LIMITS, Demand.STRICT)
        self._subject, self._param = subject, param
        self._has_large_number = _names_a_large_number(self.root)
        self._references: dict[str, str] = {}
        self._undefined: list[tuple[str, Json]] = []
        self._is_defining = False

    def value(self, given: object) -> str:
        if given is False:
            self._give_up("a part that nothing fits")
        schema = as_schema(given)
        if isinstance(self._notation, FixedJsonNotation) and not self._has_inexact_number(schema):
            own = schema if given is self.root else standalone(schema, self.root)
            return self._lark.json(own, compact=self._notation.compact)
        if not limits_of(schema):
            return self._any_value()
        if "$ref" in schema or "allOf" in schema:
            return self._reference(schema)
        return self._resolved_value(schema)

    def keywords(self, notation: JsonNotation) -> str:
        """Returns the grammar of the root as a Python call's arguments, from behind the opening parenthesis."""
        properties, required, others = self.members(self.top())
        return self._members(
            {key: self.value(each) for key, each in properties.items()}, required, others, notation, ")"
        )

    def top(self) -> Json:
        """Returns the root as one object.

        Alternatives at the top are not enforced, so a strict schema with them is refused.
        """
        schema = self.resolved(self.root)
        self.check(schema)
        if alternatives(schema):
            self._give_up("alternatives at its top")
        return schema

    def members(self, schema: Json) -> tuple[Json, list[str], object]:
        """Returns an object's properties, its required keys, and the schema of any other key, which is
        False if there may be none.
        """
        properties = properties_of(schema)
        required = list(dict.fromkeys(key for key in as_list(schema.get("required")) if isinstance(key, str)))
        if len(properties.keys() | required) > _MOST_PROPERTIES and not self.is_strict:
            return {}, [], {}
        others = schema.get("additionalProperties", False if self.is_strict and properties else {})
        others = {} if "patternProperties" in schema else others
        return properties | {key: others or {} for key in required if key not in properties}, required, others

    def check(self, schema: Json, *, as_text: bool = False) -> None:
        """Refuses a strict schema with a keyword that these rules do not enforce, or that none does on bare text."""
        if self.is_strict and declared_types(schema) and "string" not in declared_types(schema):
            schema = {key: value for key, value in schema.items() if key != "format"}  # OpenAPI's int64 is a note.
        if unknown := limits_of(schema).keys() - (_STRUCTURE if as_text else _ENFORCED):
            self._give_up(min(unknown))

    def resolved(self, schema: object) -> Json:
        return resolved(schema, self.root, self._merged)

    def options(self, schema: Json) -> list[Json]:
        """Returns each of the schema's alternatives, merged with the keywords that stand beside them."""
        shared = {key: value for key, value in schema.items() if key not in ("anyOf", "oneOf")}
        possible = [option for option in alternatives(schema) if option is not False]
        if alternatives(schema) and not possible:
            self._give_up("a part that nothing fits")
        return [self._merged(shared, as_schema(option)) for option in possible]

    def constants(self, schema: Json) -> list[Any]:
        """Returns the values that the schema lists.

        If it is strict, only those that fit its other keywords too are returned.
        """
        values = constants(schema)
        if not self.is_strict or not schema.keys() & {"const", "enum"}:
            return values
        if any(isinstance(value, dict | list) for value in values) and (
            beside := limits_of(schema).keys() - _BOUNDS - {"type", "const", "enum"}
        ):
            self.refuse(f"{min(beside)} beside a constant")
        if "const" in schema and "enum" in schema:
            values = [value for value in values if repr(value) in map(repr, as_list(schema["enum"]))]
        return [value for value in values if _fits(value, schema)] or self.refuse("a part that nothing fits")

    def refuse(self, cause: str) -> NoReturn:
        beside = ", beside an integer beyond 2**53" if self._has_large_number else ""
        message = f"`{self._param}` cannot be enforced for this model: {self._subject} has {cause}{beside}."
        raise DraftmeshError(message, param=self._param)

    def _give_up(self, cause: str) -> None:
        if self.is_strict:
            self.refuse(cause)

    def _merged(self, first: Json, second: Json) -> Json:
        if self.is_strict and (keyword := lost_in_merging(first, second)):
            self.refuse(f"{keyword} in two schemas of one value")
        return merged(first, second)

    def _has_inexact_number(self, schema: Json) -> bool:
        """llguidance holds numbers as doubles, so it gets only the parts of a schema that doubles can hold."""
        return self._has_large_number and (_names_a_large_number(schema) or _has_reference(schema))

    def _reference(self, schema: Json) -> str:
        """References may form cycles and long chains, so their rules are named first and defined from a list."""
        key = repr((limits_of(schema), schema.get("nullable")))
        self._lark.count_work(key)
        if key not in self._references:
            self._references[key] = self._lark.new_name()
            self._undefined.append((self._references[key], self.resolved(schema)))
        if not self._is_defining:
            self._is_defining = True
            while self._undefined:
                name, target = self._undefined.pop()
                is_json = isinstance(self._notation, FixedJsonNotation)
                is_exact = is_json and "$ref" not in target and not self._has_inexact_number(target)
                self._lark.define(name, self.value(target) if is_exact else self._resolved_value(target))
            self._is_defining = False
        return self._references[key]

    def _resolved_value(self, schema: Json) -> str:
        self._lark.count_work(" ".join([*schema, *properties_of(schema), *map(str, as_list(schema.get("required")))]))
        self.check(schema)
        if options := self.options(schema):
            rules = list(map(self.value, options))
        elif 0 < len(values := self.constants(schema)) <= _MOST_CONSTANTS or (values and self.is_strict):
            rules = list(map(self._constant, values))
        else:
            kinds = declared_types(schema) or JSON_TYPES
            rules = [
                self._of_type(kind, schema) for kind in sorted(kinds - {"integer"} if "number" in kinds else kinds)
            ]
        if schema.get("nullable") is True:  # `nullable` is OpenAPI's keyword, which the makers of tools use too.
            rules.append(self._notation.atom(None))
        return self._lark.rule(either(rules))

    def _of_type(self, kind: str, schema: Json) -> str:
        match kind:
            case "string":
                return self._notation.string(*self._counts(schema, "Length"))
            case "integer" | "number":
                return self._number(schema, is_integer=kind == "integer")
            case "boolean":
                return either(map(self._notation.atom, (True, False)))
            case "array":
                return self._array(schema)
            case "object":
                properties, required, others = self.members(schema)
                values = {key: self.value(each) for key, each in properties.items()}
                return f'"{{" {self._members(values, required, others, self._notation, "}")}'
        return self._notation.atom(None)

    def _number(self, schema: Json, *, is_integer: bool) -> str:
        if not self._holds_limits:
            return numbers.NUMBER
        lower, upper = numbers.bounds_of(schema)
        if any(type(schema.get(key)) is int and not numbers.is_number(schema[key]) for key in _BOUNDS):
            self._give_up("a bound of more than 100 digits")
        if not numbers.has_room(lower, upper, for_integer=is_integer):
            self._give_up("a minimum above its maximum")
            lower = upper = None
        integer = numbers.INTEGER if self.is_strict else numbers.WHOLE_NUMBER
        return numbers.between(self._lark, integer if is_integer else numbers.NUMBER, lower, upper)

    def _counts(self, schema: Json, of: str) -> tuple[int, int | None]:
        """Returns the least and the most items or characters that are enforced."""
        least, most = (schema.get(f"{end}{of}") if self._holds_limits else None for end in ("min", "max"))
        least, most = least if type(least) is int and least > 0 else 0, most if type(most) is int else None
        if most is not None and most < least:
            self._give_up(f"min{of} above max{of}")
            return 0, None
        if self.is_strict:
            return least, most if most is None else min(most, max(least, _MOST_COUNT))
        return min(least, _MOST_COUNT), most if most is not None and most <= _MOST_COUNT else None

    def _array(self, schema: Json) -> str:
        notation, (least, most) = self._notation, self._counts(schema, "Items")
        if isinstance(schema.get("items"), list):
            self._give_up("a list as its items")
        item = self.value({} if "prefixItems" in schema else schema.get("items"))
        more = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        later = "" if most == 1 else f"({notation.punctuation(',')} {item}){more}"
        options = [] if most == 0 else [f"{item} {later} {_end(notation, ']')}"]
        return self._lark.rule(f'"[" {notation.space} {either(options + ([] if least else [quoted("]")]))}')

    def _members(
        self, values: dict[str, str], required: list[str], others: object, notation: JsonNotation, bracket: str
    ) -> str:
        """Returns the grammar of an object from behind its opening bracket.

        `values` has the rule of each listed key's value.
        """
        lark, assignment, comma = self._lark, notation.punctuation(notation.assignment), notation.punctuation(",")
        # Gemma's template sorts the keys, so that is the order that the model has learned.
        keys = sorted(values, key=str.lower) if isinstance(notation, GemmaNotation) else list(values)
        members = {key: lark.rule(f"{notation.key(key)} {assignment} {values[key]}") for key in keys}
        other = None if others is False else lark.rule(f"{notation.other_key(keys)} {assignment} {self.value(others)}")
        options = [] if required else [quoted(bracket)]
        if members or other:
            order = in_order if self.is_strict else in_any_order
            options.append(f"{order(lark, members, required, other, comma)} {_end(notation, bracket)}")
        return lark.rule(f"{notation.space} {either(options)}")

    def _constant(self, value: object) -> str:
        notation = self._notation
        if isinstance(value, str):
            return notation.text(value)
        if isinstance(value, dict):
            values = {key: self._constant(member) for key, member in value.items()}
            return f'"{{" {self._members(values, list(value), False, notation, "}")}'
        if isinstance(value, list):
            items = f" {notation.punctuation(',')} ".join(map(self._constant, value))
            end = _end(notation, "]") if items else '"]"'
            return self._lark.rule(f'"[" {notation.space} {items} {end}')
        if value is None or isinstance(value, bool):
            return notation.atom(value)
        is_fixed = self.is_strict or not numbers.is_number(value)
        return quoted(repr(value)) if is_fixed else numbers.equal(Decimal(str(value)))

    def _any_value(self) -> str:
        kinds, key = sorted(JSON_TYPES - {"integer"}), f"any {type(self._notation).__name__}"
        return self._lark.recursive(key, lambda: either(self._of_type(kind, {}) for kind in kinds))


def _end(notation: JsonNotation, bracket: str) -> str:
    """Returns the grammar of what follows the last item or member."""
    comma = f'("," {notation.space})?' if notation.allows_trailing_comma else ""
    return f"{notation.space} {comma} {quoted(bracket)}"


def _fits(value: object, schema: Json) -> bool:
    """Whether the value has one of the schema's types, and lies within its bounds."""
    kinds = {type_of(value)}
    if isinstance(value, int | float) and not isinstance(value, bool):
        point, (lower, upper) = numbers.Bound(Decimal(str(value)), is_exclusive=False), numbers.bounds_of(schema)
        if not all(numbers.has_room(*ends, for_integer=False) for ends in ((lower, point), (point, upper))):
            return False
        kinds = {"number"} if value % 1 else {"number", "integer"}
    return bool(kinds & (declared_types(schema) or JSON_TYPES))


def _has_reference(value: object) -> bool:
    members = value.values() if isinstance(value, dict) else as_list(value)
    return (isinstance(value, dict) and "$ref" in value) or any(map(_has_reference, members))


def _names_a_large_number(value: object, *, is_compared: bool = False) -> bool:
    if isinstance(value, dict):
        compared = _BOUNDS | {"const", "enum"}
        return any(
            _names_a_large_number(each, is_compared=is_compared or key in compared) for key, each in value.items()
        )
    if isinstance(value, list):
        return any(_names_a_large_number(item, is_compared=is_compared) for item in value)
    return is_compared and isinstance(value, int) and abs(value) > 2**53
