"""What a parameter's JSON schema says of its type."""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from draftmesh.services.gateway.generation.messages import Json

_MOST_DEPTH = 8
JSON_TYPES = {"string", "boolean", "integer", "number", "null", "array", "object"}
_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_SCHEMA_KEYWORDS = {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
# The keywords that can make a value invalid. JSON Schema takes all others, such as `title` or `x-order`, for notes.
_LIMITING_KEYWORDS = _SCHEMA_KEYWORDS | {
    *("type", "enum", "const", "not", "if", "then", "else", "$ref", "$dynamicRef", "$recursiveRef"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minItems", "maxItems", "uniqueItems", "contains", "minContains", "maxContains"),
    *("additionalItems", "unevaluatedItems", "unevaluatedProperties"),
    *("properties", "patternProperties", "propertyNames", "required", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_TYPES = {
    list: "array",
    dict: "object",
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
}


def as_schema(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def properties_of(schema: Json) -> Json:
    return as_schema(schema.get("properties"))


def limits_of(schema: Json) -> Json:
    """Returns the schema without its notes."""
    return {key: value for key, value in schema.items() if key in _LIMITING_KEYWORDS}


def merged(first: Json, second: Json) -> Json:
    """Returns one schema that allows at least what both allow.

    Where both limit the same thing, the second's limit is kept.
    """
    schema = first | second
    if "properties" in first and "properties" in second:
        schema["properties"] = properties_of(first) | properties_of(second)
    if "required" in first and "required" in second:
        schema["required"] = as_list(first["required"]) + as_list(second["required"])
    return schema


def lost_in_merging(first: Json, second: Json) -> str | None:
    """Returns a keyword that forbids less in `merged` than it does in its own schema, if there is one."""
    for own, other in (first, second), (second, first):
        is_limited = own.get("additionalProperties", True) not in (True, {})
        if is_limited and properties_of(other).keys() - properties_of(own).keys():
            return "additionalProperties"
    for key in sorted(limits_of(first).keys() & second.keys() - {"required"}):
        if key == "properties":
            is_kept = all(properties_of(second).get(name, each) == each for name, each in properties_of(first).items())
        elif key == "type":
            types = declared_types(first)
            is_kept = declared_types(second) <= (types | {"integer"} if "number" in types else types)
        else:
            is_kept = repr(first[key]) == repr(second[key])
        if not is_kept:
            return key
    return None


def resolved(schema: object, root: Json, merge: Callable[[Json, Json], Json] = merged) -> Json:
    """Returns the schema with an `allOf` of one schema unwrapped, and its `$ref` followed if that leads into `root`."""
    own = as_schema(schema)
    for _ in range(_MOST_DEPTH):
        if len(as_list(own.get("allOf"))) == 1:
            keyword, target = "allOf", own["allOf"][0]
        elif (target := _referred_to(own.get("$ref"), root)) is not None:
            keyword = "$ref"
        else:
            break
        own = merge(
            {"not": {}} if target is False else as_schema(target),
            {key: value for key, value in own.items() if key != keyword},
        )
    return own


def _referred_to(reference: object, root: Json) -> object:
    """Returns the part of `root` that a JSON pointer names, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    target: object = root
    for step in unquote(reference).split("/")[1:]:
        members = {str(i): item for i, item in enumerate(target)} if isinstance(target, list) else as_schema(target)
        target = members.get(step.replace("~1", "/").replace("~0", "~"))
    return target


def standalone(schema: object, root: Json) -> Json:
    """Returns a part of `root` as a schema of its own, in which its references still lead where they did."""

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(moved, value))
        if not isinstance(value, dict):
            return value
        members = {key: moved(member) for key, member in value.items()}
        if isinstance(reference := value.get("$ref"), str) and reference.startswith("#"):
            members["$ref"] = f"#/$defs/root{reference[1:]}"
        return members

    own: Json = moved(as_schema(schema))
    if own == as_schema(schema):
        return own
    return own | {"$defs": {"root": moved({key: root[key] for key in root if key not in ("$id", "$schema")})}}


def simplified(schema: Json) -> Json:
    """Returns an equivalent schema that llguidance is likelier to take.

    It refuses some keywords even where they forbid nothing, or say no more than `properties` can. One is
    `propertyNames`, which Zod writes for every record.
    """
    own = {key: value for key, value in schema.items() if (key, value) != ("uniqueItems", False)}
    for key, value in own.items():
        if key in _SCHEMA_MAPS and isinstance(value, dict):
            own[key] = {name: simplified(each) if isinstance(each, dict) else each for name, each in value.items()}
        elif key in _SCHEMA_KEYWORDS and isinstance(value, list):
            own[key] = [simplified(each) if isinstance(each, dict) else each for each in value]
        elif key in _SCHEMA_KEYWORDS and isinstance(value, dict):
            own[key] = simplified(value)
    names = own.get("propertyNames")
    if names is True or isinstance(names, dict):
        limits = {key: value for key, value in as_schema(names).items() if (key, value) != ("type", "string")}
        listed = as_list(limits.get("enum"))
        lists_names = limits.keys() == {"enum"} and all(isinstance(name, str) for name in listed)
        if not limits.keys() - {"title", "description"}:
            del own["propertyNames"]
        elif lists_names and not own.keys() & {"properties", "patternProperties"}:
            del own["propertyNames"]
            own["properties"] = dict.fromkeys(listed, own.get("additionalProperties", {}))
            own["additionalProperties"] = False
    return own


def alternatives(schema: Json) -> list[Any]:
    return as_list(schema.get("anyOf")) or as_list(schema.get("oneOf"))


def constants(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else as_list(schema.get("enum"))


def variants(schema: object, root: Json) -> Iterator[Json]:
    """Yields the schema, its alternatives, and theirs in turn."""
    level = [schema]
    for _ in range(_MOST_DEPTH):
        yield from (found := [resolved(each, root) for each in level])
        level = list({id(one): one for each in found for one in alternatives(each)}.values())


def type_of(value: object) -> str:
    return _TYPES[type(value)]


def declared_types(schema: Json) -> set[str]:
    """Returns the types under `type`. The set is empty if there are none, or one that JSON lacks, such as "any"."""
    types = {str(name).lower() for name in as_list(schema.get("type")) or [schema.get("type")] if name}
    return types if types <= JSON_TYPES else set()


def types_of(schema: object, root: Json) -> set[str]:
    """Returns the types that a value may have.

    The set is empty if the schema, or one of its alternatives, allows any.
    """
    types: set[str] = set()
    for each in variants(schema, root):
        own = set(map(type_of, constants(each))) or declared_types(each)
        if not own and not alternatives(each):
            return declared_types(resolved(schema, root))
        types |= own | ({"null"} if each.get("nullable") is True else set())
    return types


def only_values(schema: object, root: Json) -> list[Any]:
    """Returns all the values that the schema allows if it lists them, and otherwise an empty list."""
    values: list[Any] = []
    for each in variants(schema, root):
        if not (own := [None] if each.get("type") == "null" else constants(each)) and not alternatives(each):
            return []
        values += own + ([None] if each.get("nullable") is True else [])
    return values


def parameter_types(name: str, root: Json) -> set[str]:
    schemas = [own[name] for each in variants(root, root) if name in (own := properties_of(each))]
    top = resolved(root, root)
    return types_of(
        {"anyOf": schemas or [None if "patternProperties" in top else top.get("additionalProperties")]}, root
    )


def forbids_parameter(name: str, root: Json) -> bool:
    top = resolved(root, root)
    is_listed = name in properties_of(top) or name in as_list(top.get("required"))
    return not is_listed and top.get("additionalProperties", not properties_of(top)) is False
