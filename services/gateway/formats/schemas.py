"""What a parameter's JSON schema says of its type."""

from typing import Any

from draftmesh.services.gateway.generation.messages import Json

_MOST_DEPTH = 8
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


def as_schema(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def resolved(schema: object, root: Json) -> Json:
    """With its `$ref` followed, if that points into `root`."""
    own = as_schema(schema)
    if not (isinstance(reference := own.get("$ref"), str) and reference.startswith("#")):
        return own
    for key in reference.split("/")[1:]:
        root = as_schema(root.get(key))
    return root


def alternatives(schema: Json) -> list[Any]:
    return as_list(schema.get("anyOf")) or as_list(schema.get("oneOf"))


def constants(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else as_list(schema.get("enum"))


def types_of(schema: object, root: Json) -> set[str]:
    """Empty if it does not say."""
    types: set[str] = set()
    level = [resolved(schema, root)]
    for _ in range(_MOST_DEPTH):
        for each in level:
            types.update(map(str, as_list(stated := each.get("type")) or ([stated] if stated else [])))
            types.update(_TYPES.get(type(value), "object") for value in constants(each))
        level = list({id(own := resolved(one, root)): own for each in level for one in alternatives(each)}.values())
    return types
