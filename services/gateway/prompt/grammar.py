"""`response_format` and `tool_choice` as a grammar, in llguidance's dialect of Lark. The worker compiles it."""

import json
from collections.abc import Mapping

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.formats.tools import ToolUse
from draftmesh.services.gateway.generation.messages import MAX_CALLS, Json
from draftmesh.shared.wire import Grammar

_ANY_OBJECT = {"type": "object"}
# Fixed white space: the model cannot pad, and the text between two values is forced, so it is always drafted.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def grammar_for(schema: Json | None, use: ToolUse | None, added_tokens: Mapping[str, int]) -> Grammar | None:
    """None if any output will do. `added_tokens` are those that are not text to llguidance."""
    if use is None:
        return None if schema is None else Grammar(f"start: {_json(schema)}", "response_format")
    if use.required:
        return _with_calls(["start: open calls"], use, added_tokens, "tools")
    if schema is not None:
        if not use.convention.tags:
            raise DraftmeshError(
                "This model writes calls as bare JSON, which cannot be told from an answer in `response_format`; "
                "leave that out, or set `tool_choice`.",
                param="response_format",
            )
        return _with_calls([f"start: open calls | {_json(schema)}"], use, added_tokens, "response_format")
    if use.parallel and not any(function.strict for function in use.callable):
        return None
    return _with_calls(_text_or_calls(use, added_tokens), use, added_tokens, "tools")


def _with_calls(start: list[str], use: ToolUse, added_tokens: Mapping[str, int], param: str) -> Grammar:
    """Adds the rules `open`, the first call's opening tag, and `calls`, all that follows it."""
    convention = use.convention
    opening, before, after = '""', "", ""
    if convention.tags:
        opening, closing = (f"<[{added_tokens[t]}]>" if t in added_tokens else json.dumps(t) for t in convention.tags)
        before, after = r'"\n"', rf'"\n" {closing}'
    more = rf'("\n" open call){{0,{MAX_CALLS - 1}}}' if use.parallel and convention.parallel else ""
    bodies, fallbacks = [], {}
    for index, function in enumerate(use.callable):
        rule = f"arguments_{index}"
        bodies.append(json.dumps(f'{{"name": "{function.name}", "{convention.arguments_key}": ') + f" {rule}")
        start = [*start, f"{rule}: {_json(function.schema if use.required or function.strict else _ANY_OBJECT)}"]
        if use.required and not function.strict:
            fallbacks[rule] = [_json(function.schema, lenient=True), _json(_ANY_OBJECT)]
    rules = [f"open: {opening}", f"calls: call {more}", f'call: {before} ({" | ".join(bodies)}) "}}" {after}']
    return Grammar("\n".join(start + rules), param, fallbacks)


def _text_or_calls(use: ToolUse, added_tokens: Mapping[str, int]) -> list[str]:
    """Text is whatever the parser would not take for a call."""
    tags = use.convention.tags
    others = ",".join(str(token) for text, token in added_tokens.items() if text not in (tags or ()))
    token = f"<[{others}]>" if others else '""'
    if not tags:
        text = r'TEXT: /(?s:.*)/ & ~/\s*\{\s*"name"\s*:\s*"[^"]*"\s*,\s*"(parameters|arguments)"(?s:.*)/'
        return [f"start: {token}? (TEXT | calls)", text]
    if tags[0] in added_tokens:
        return [f"start: TEXT ({token} TEXT)* (open calls)?", f"TEXT: /(?s:.*)/ & ~/(?s:.*){tags[0]}(?s:.*)/"]
    return [f"start: (TEXT {token})* (TEXT | lead calls)", f'lead[lazy]: TEXT "{tags[0]}"', "TEXT: /(?s:.*)/"]


def _json(schema: Json, *, lenient: bool = False) -> str:
    """Replaces any `x-guidance` in the request's schema, which could turn enforcement off."""
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT | {"lenient": lenient}}, ensure_ascii=False)
