"""What a parameter's JSON schema says of its type."""

from collections.abc import Iterator
from typing import Any

from draftmesh.services.gateway.generation.messages import Json

_MOST_DEPTH = 8
_JSON_TYPES = {"string", "boolean", "integer", "number", "null", "array", "object"}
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


def resolved(schema: object, root: Json) -> Json:
    """With an `allOf` of one schema unwrapped, and its `$ref` followed if that points into `root`."""
    own = as_schema(schema)
    for _ in range(_MOST_DEPTH):
        if len(as_list(own.get("allOf"))) == 1:
            keyword, target = "allOf", as_schema(own["allOf"][0])
        elif isinstance(reference := own.get("$ref"), str) and reference.startswith("#"):
            keyword, target = "$ref", root
            for key in reference.split("/")[1:]:
                target = as_schema(target.get(key))
        else:
            break
        own = target | {key: value for key, value in own.items() if key != keyword}
    return own


def standalone(schema: object, root: Json) -> Json:
    """A part of `root` as a schema of its own, in which its references still lead where they did."""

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


def alternatives(schema: Json) -> list[Any]:
    return as_list(schema.get("anyOf")) or as_list(schema.get("oneOf"))


def constants(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else as_list(schema.get("enum"))


def variants(schema: object, root: Json) -> Iterator[Json]:
    """The schema and its alternatives, and theirs in turn."""
    level = [schema]
    for _ in range(_MOST_DEPTH):
        yield from (found := [resolved(each, root) for each in level])
        level = list({id(one): one for each in found for one in alternatives(each)}.values())


def type_of(value: object) -> str:
    return _TYPES[type(value)]


def types_of(schema: object, root: Json) -> set[str]:
    """Empty if it does not say, or names a type that JSON lacks, such as "any"."""
    types: set[str] = set()
    for each in variants(schema, root):
        names = as_list(each.get("type")) or [each.get("type")]
        types.update(str(name).lower() for name in names if name)
        types.update(map(type_of, constants(each)))
    return types if types <= _JSON_TYPES else set()


def only_values(schema: object, root: Json) -> list[Any]:
    """All that the schema allows, if it lists that."""
    values: list[Any] = []
    for each in variants(schema, root):
        if not (own := [None] if each.get("type") == "null" else constants(each)) and not alternatives(each):
            return []
        values += own
    return values


def parameter_types(name: str, root: Json) -> set[str]:
    schemas = [own[name] for each in variants(root, root) if name in (own := as_schema(each.get("properties")))]
    return types_of({"anyOf": schemas}, root)
