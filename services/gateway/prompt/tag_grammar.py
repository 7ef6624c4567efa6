"""The grammar of a call's arguments where each stands between tags, as in `<parameter=key>value</parameter>`.

A string there has no escapes, so it may hold its own closing tag. As in the parser, that tag ends the string only if
the next parameter or the end of the call follows it. By then the mask cannot take those tags back. If a required
parameter is missing, it therefore follows the call's closing tag, where the parser also looks for it.
"""

import json
import re

from draftmesh.services.gateway.formats.format import CallFormat
from draftmesh.services.gateway.formats.schemas import only_values, types_of
from draftmesh.services.gateway.prompt.lark import ANY_TEXT, SPACE, Lark, either, quoted, regex
from draftmesh.services.gateway.prompt.member_order import PARAMETER_BITS, Permutation
from draftmesh.services.gateway.prompt.value_grammar import ValueGrammar


def tagged_arguments(lark: Lark, calls: CallFormat, values: ValueGrammar) -> str:
    """Returns the grammar of the parameters in any order, followed by the call's closing tag."""
    before_key, before_value, after_value = calls.parameter
    properties, required, others = values.members(values.top())
    if values.is_strict and len(required) > PARAMETER_BITS:
        values.refuse(f"more than {PARAMETER_BITS} required parameters")
    seen = Permutation(properties, required)
    opening, closing = f"{SPACE} {lark.tag(before_key)}", f"{SPACE} {lark.tag(calls.close)}"
    parameter, after_typed, in_string = lark.new_name(), lark.new_name(), lark.new_name()

    def written(key: str, schema: object) -> tuple[str, str]:
        """Returns the parameter's grammar up to where a parametric rule takes over, and the name of that rule."""
        head = f"{key} {lark.tag(before_value)}"
        value = _typed_value(lark, values, schema, on_own_line=before_value.endswith("\n"))
        return (head, in_string) if value is None else (f"{head} {value} {lark.tag(after_value)}", after_typed)

    options = []
    for key, schema in properties.items():
        start, rule = written(quoted(key), schema)
        options.append(f"{start} {seen.then(key, rule)}")
    any_key = regex(rf"[^\n<>{re.escape(before_value[0])}]{{1,256}}")
    other_key = lark.lexeme(f"{any_key} & ~{either(map(quoted, properties))}" if properties else any_key)
    start, rule = written(other_key, others or {})
    is_closed = others is False and not seen.untracked
    # After a string, the model can open one more parameter than a closed schema has. That one must not be a dead end.
    options.append(f"{start} {rule}::_" + (f" %if {seen.has_all}" if others is False else ""))
    lark.define(f"{parameter}::_", " | ".join(options))

    more = f"{opening} {parameter}::_" + (f" %if not({seen.has_all})" if is_closed else "")
    lark.define(f"{after_typed}::_", f"{closing} %if {seen.has_required} | {more}")

    last = lark.text_through(f"{after_value} {calls.close}")
    endings = [
        f"{lark.text_through(f'{after_value} {before_key}')} {parameter}::_",
        f"{last} %if {seen.has_required}",
        f"{last} {opening} {parameter}::_ %if not({seen.has_required})",
    ]
    if not calls.section.close and not lark.first_token(calls.close):
        # Models forget the last parameter's closing tag. This lexeme is greedy, so only the answer's end completes it.
        endings.append(f"{lark.lexeme(f'{ANY_TEXT} {lark.tag(calls.close)} {SPACE}')} %if {seen.has_required}")
    lark.define(f"{in_string}::_", " | ".join(endings))
    return f"{after_typed}::0"


def _typed_value(lark: Lark, values: ValueGrammar, schema: object, *, on_own_line: bool) -> str | None:
    """Returns the grammar of the value with the white space around it, or None if any text will do."""
    types = types_of(schema, values.root)
    if types and "string" not in types:
        printed = [word for kind, word in (("boolean", "/True|False/"), ("null", '"None"')) if kind in types]
        return f"{SPACE} {either([values.value(schema), *printed])} {SPACE}"  # Templates print values as Python does.
    if constants := _strict_constants(lark, values, schema) if values.is_strict else only_values(schema, values.root):
        words = [quoted(each) for each in constants if isinstance(each, str)]
        line_break = r'"\n"?' if on_own_line else ""
        others = [each for each in constants if not isinstance(each, str)]
        words += [quoted(spelling) for each in others for spelling in (json.dumps(each), repr(each))]
        return lark.lexeme(f"{line_break} {either(words)} {line_break}")
    return None


def _strict_constants(lark: Lark, values: ValueGrammar, schema: object) -> list[object]:
    """Returns all values that a strict schema allows, or none if it allows any text.

    It refuses any other limit on text.
    """
    if schema is False:
        values.refuse("a part that nothing fits")
    constants: list[object] = []
    is_listed, pending, visited = True, [schema], set()
    while pending:
        own = values.resolved(pending.pop())
        lark.count_work(key := repr(own))
        if key in visited:
            continue
        visited.add(key)
        if options := values.options(own):
            pending += options
        elif listed := [None] if own.get("type") == "null" else values.constants(own):
            constants += listed
        else:
            is_listed = False
        if not is_listed or not own.keys() & {"const", "enum"}:
            values.check(own, as_text=True)
        constants += [None] * (own.get("nullable") is True)
    return constants if is_listed else []
