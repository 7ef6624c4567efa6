"""Random JSON schemas with values that fit them, and the many ways in which a model may spell those."""

import json
import re

TEXTS = ["", "a", "12", "null", "é 日本 🙂", "a \"b\" \\ 'c'", "src/a.py", " x\n\ty\n", "<table>", "}]),"]
TEXTS += ["a\n</parameter>\nb", "<x>\n</parameter>\n</x>\n"]
KEYS = ["path", "path_2", "dry_run", "recursive", "a", "ab", "URL", "é", "name", "type"]
NUMBERS = [0, 1, -1, 7, 250, 1000, 2**53 + 1, 0.5, -0.25, 1e-05, 1500.0, 2.5e20]


def random_case(rng, definitions, depth=0, kind=None):
    """A schema and a value that fits it. The targets of its references are added to `definitions`."""
    kinds = ["string", "number", "boolean", "enum", "any"] + ["object", "object", "array", "anyOf", "$ref"] * (
        depth < 4
    )
    match kind or rng.choice(kinds):
        case "string":
            text = rng.choice(TEXTS)
            limits = [{}, {"maxLength": len(text)}, {"minLength": len(text)}, {"format": "uri"}, {"pattern": "^"}]
            return {"type": rng.choice(["string", ["string", "boolean"]])} | rng.choice(limits), text
        case "number":
            number = rng.choice(NUMBERS)
            limits = [{}, {"minimum": number}, {"maximum": number}, {"exclusiveMinimum": -2, "maximum": 10**21}]
            return {"type": "integer" if number % 1 == 0 and rng.random() < 0.5 else "number"} | rng.choice(
                limits
            ), number
        case "boolean":
            return {"type": ["boolean", "null"]}, rng.choice([True, False, None])
        case "enum":
            values = rng.choice([rng.sample(TEXTS[1:9], 3), rng.sample(NUMBERS, 3), [{"b": 1, "a": [True, "x"]}, []]])
            return {"enum": values}, shuffled(rng, rng.choice(values))
        case "any":
            return rng.choice([{}, True, {"description": "x"}]), random_case(
                rng, {}, depth + 1, rng.choice(["object", "number"])
            )[1]
        case "array":
            item, value = random_case(rng, definitions, depth + 1)
            count = rng.randrange(3)
            return {"type": "array", "items": item} | rng.choice([{}, {"minItems": count, "maxItems": count}]), [
                value
            ] * count
        case "anyOf":
            cases = [random_case(rng, definitions, depth + 1, each) for each in ("object", "object", "number")]
            return {"anyOf": [schema for schema, _ in cases]}, rng.choice(cases)[1]
        case "$ref":
            schema, value = random_case(rng, definitions, depth + 1)
            definitions[name := f"d/{len(definitions)}"] = schema
            reference = {"$ref": f"#/$defs/{name.replace('/', '~1')}"}
            return rng.choice([reference, {"allOf": [reference]}]), value
    cases = {key: random_case(rng, definitions, depth + 1) for key in rng.sample(KEYS, rng.randrange(5))}
    value = {key: member for key, (_, member) in cases.items() if rng.random() < 0.8}
    schema = {"type": "object", "properties": {key: each for key, (each, _) in cases.items()}}
    schema["required"] = [key for key in value if rng.random() < 0.6]
    if rng.random() < 0.4:
        schema["additionalProperties"] = False
    elif rng.random() < 0.4:
        others, value["unlisted"] = random_case(rng, definitions, depth + 1, "number")
        schema |= rng.choice([{}, {"additionalProperties": others}])
    return schema, shuffled(rng, value)


def random_function(rng):
    """A function's parameters, and arguments that fit them."""
    definitions = {}
    schema, arguments = random_case(rng, definitions, kind="object")
    return schema | {"$defs": definitions}, arguments


def shuffled(rng, value):
    return dict(rng.sample(list(value.items()), len(value))) if isinstance(value, dict) else value


def spelled(rng, value, notation="json"):
    """`value` in JSON, or in Python's or Gemma's notation, with any white space, escapes and exponents."""

    def space():
        return rng.choice(["", "", " ", "\n    "])

    def joined(items):
        return space() + ",".join(f"{space()}{item}{space()}" for item in items)

    if isinstance(value, dict):
        keys = {key: key if notation == "gemma" else spelled(rng, key, notation) for key in value}
        members = (f"{keys[key]}{space()}:{space()}{spelled(rng, each, notation)}" for key, each in value.items())
        return f"{{{joined(members)}}}"
    if isinstance(value, list):
        return f"[{joined(spelled(rng, item, notation) for item in value)}]"
    if isinstance(value, str):
        if notation == "gemma":
            return f'<|"|>{value}<|"|>'
        escaped = json.dumps(value)
        other = repr(value) if notation == "python" else re.sub("/", r"\/", escaped)
        return rng.choice([json.dumps(value, ensure_ascii=False), escaped, other])
    if value is None or isinstance(value, bool):
        return rng.choice([json.dumps(value), repr(value)]) if notation == "python" else json.dumps(value)
    return rng.choice([json.dumps(value), *[f"{value:.3e}"] * (value != 0 and float(f"{value:.3e}") == value)])


def written_call(rng, calls, name, arguments):
    """An answer with this one call in the format `calls`, its arguments spelled at random."""
    if calls.arguments == "tags":
        holes = {key: value if isinstance(value, str) else [f"@{key}"] for key, value in arguments.items()}
        text = calls.write([(name, holes)])
        for key, value in arguments.items():
            text = text.replace(json.dumps([f"@{key}"], ensure_ascii=False), spelled(rng, value))
        return text
    if calls.arguments == "python":
        own = ", ".join(f"{key}={spelled(rng, value, 'python')}" for key, value in arguments.items())
        return calls.write([(name, {})]).replace("()", f"({own})")
    own = spelled(rng, arguments, "gemma" if calls.arguments == "gemma" else "json")
    return calls.write([(name, {})]).replace("{}", own)
