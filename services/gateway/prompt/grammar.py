"""`response_format` and the tools as a grammar of the whole answer. The worker compiles it."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.formats.format import Format, Tags, fill
from draftmesh.services.gateway.formats.tools import ToolUse
from draftmesh.services.gateway.generation.messages import MAX_CALLS, Json
from draftmesh.services.gateway.prompt.call_grammar import CallGrammar
from draftmesh.services.gateway.prompt.lark import ANY_TEXT, SPACE, GrammarTooLargeError, Lark, either, quoted
from draftmesh.services.gateway.prompt.notations import FixedJsonNotation
from draftmesh.services.gateway.prompt.value_grammar import Demand, ValueGrammar
from draftmesh.shared.wire import MAX_GRAMMAR_CHARS, Grammar

Reasoning = Literal["open", "may open", "closed"]
"""The state of the reasoning at the start of the answer."""

_GAP = r"/\n{1,2}/?"
# A model that would rather go on with text takes all the white space that it can get.
_AFTER_CALL = r"/[ \t\r\n]{0,2}/"


@dataclass(frozen=True)
class Answer:
    """What a grammar must know of the model, and of where its prompt ends."""

    format: Format
    markup: Mapping[str, int]
    """The special tokens."""
    end_tokens: Collection[int] = ()
    reasoning: Reasoning = "closed"
    plain_tags: Mapping[str, int] = field(default_factory=dict)
    """The tags that are one token without being special, as Qwen's `<tool_call>` is. A grammar takes them for text."""


def grammar_for(schema: Json | None, use: ToolUse | None, answer: Answer) -> Grammar | None:
    """Returns None if any output will do. Reasoning is left free, and the rest of the grammar starts after it."""
    schema = None if use and use.required else schema
    if use is None and schema is None:
        return None
    if use and schema is not None and answer.format.calls.is_bare:
        raise DraftmeshError(
            "This model writes calls as bare JSON, which cannot be told from an answer in `response_format`; "
            "leave that out, or set `tool_choice`.",
            param="response_format",
        )
    param = "tools" if schema is None else "response_format"
    strict = [bool(function.strict) for function in use.callable] if use else []
    demands = [Demand.LIMITS if use and use.required else Demand.SHAPE, *[Demand.NOTHING] * (not all(strict))]
    sources = []
    for demand in demands:
        with suppress(GrammarTooLargeError):
            sources.append(_source(schema, use, answer, demand))
    if not sources:
        raise DraftmeshError(f"The grammar of `{param}` exceeds {MAX_GRAMMAR_CHARS} characters.", param=param)
    is_optional = bool(use and not use.required and schema is None and not any(strict))
    return Grammar(sources[0], param, sources[1] if len(sources) > 1 else None, is_optional)


def _source(schema: Json | None, use: ToolUse | None, answer: Answer, demand: Demand) -> str:
    lark, format = Lark(answer.markup), answer.format
    options = []
    if schema is not None:
        notation = FixedJsonNotation(lark, compact=False)
        values = ValueGrammar(lark, notation, schema, Demand.STRICT, "the schema", "response_format")
        value = values.value(values.root)
        options.append(f"({lark.literal(fill(format.content.open))})? {value}" if format.content else value)
    may_write_text = bool(use and not use.required and schema is None)
    if use:
        calls = CallGrammar(lark, format.calls, use, demand)
        if may_write_text:
            options.append(_text_and_calls(lark, answer, calls))
        else:
            unknown = None if use.required else _text_and_calls(lark, answer, calls)
            options.append(_only_calls(lark, answer, calls, unknown))
    body = lark.rule(either(options))
    if answer.reasoning != "closed" and format.reasoning:
        thought = f"{_reasoning(lark, answer, format.reasoning)} {'' if may_write_text else _GAP} {body}"
        body = thought if answer.reasoning == "open" else f"{thought} | {body}"
    return lark.source(body, any_tokenization=use is not None)


def _reasoning(lark: Lark, answer: Answer, tags: Tags) -> str:
    """Returns the grammar of the reasoning.

    It forbids a call there, since some models would start one without ending the reasoning.
    """
    opening, call = "" if answer.reasoning == "open" else tags.open.rstrip(), fill(answer.format.calls.opening)
    call_token, end_token = lark.first_token(call), lark.first_token(tags.close)
    text = ANY_TEXT
    if call_tag := next((tag for tag in answer.plain_tags if call.startswith(tag)), None):
        text = f"({ANY_TEXT} & ~({ANY_TEXT} {quoted(chr(10) + call_tag)} {ANY_TEXT}))"
    start = f"{_GAP} {lark.literal(opening)}" if opening else ""
    if not end_token and not lark.first_token(opening):
        return lark.lazy(f"{start} {text} {quoted(tags.close)}")
    if not end_token:
        return f"{start} {lark.lazy(f'{text} {quoted(tags.close)}')}"
    tokens = lark.tokens([*answer.end_tokens, *(lark.markup[each] for each in (end_token, call_token) if each)])
    run = lark.lexeme(text)
    ending = lark.literal(tags.close[tags.close.index(end_token) :])
    return f"{start} {f'({run} {tokens})*' if tokens else ''} {run} {ending}"


def _only_calls(lark: Lark, answer: Answer, calls: CallGrammar, after_unknown: str | None) -> str:
    """Returns the grammar of an answer that is only calls.

    With `after_unknown`, the model may name a function that was not offered, and that rule follows the name.
    """
    format, opening = answer.format, answer.format.calls.opening
    if format.content:
        openings = either(lark.literal(fill(each)) for each in (opening, *format.calls.other_openings))
        first = f"({lark.literal(format.content.close)})? {openings}"
    # The opening must be its own token. Otherwise a model that would rather write text could spell it from a "<".
    else:
        first = lark.literal(fill(opening).rstrip(), answer.plain_tags)
        if not after_unknown:  # With SentencePiece, an answer's first token starts with a space.
            first = f'" "? {first}'
    earlier = ""
    if calls.is_parallel and not format.calls.section.close:
        again = f"{_AFTER_CALL} {'/[,;] ?/?' if format.calls.is_bare else lark.tag(opening)}"
        earlier = f"({calls.offered()} {again} {calls.first_mark}){{0,{MAX_CALLS - 1}}}"
    endings = [f"{calls.offered()} {_answer_end(lark, format)}"]
    endings += [f"{calls.unknown()} {after_unknown}"] if after_unknown else []
    return f"{first} {calls.first_mark} {earlier} {either(endings)}"


def _answer_end(lark: Lark, format: Format) -> str:
    """Returns the grammar of what may follow the last call.

    If a line break could only start another call, the mask would invent one.
    """
    return f"{_AFTER_CALL} {either(map(lark.literal, format.ignored))}?" if format.ignored else _AFTER_CALL


def _text_and_calls(lark: Lark, answer: Answer, calls: CallGrammar) -> str:
    """Returns the grammar of any text, in which each opening tag that the parser would find starts a call."""
    format, spelled = answer.format, Lark({})
    openings = [*([] if format.calls.is_bare else [format.calls.opening]), *format.calls.other_openings]
    excluded = [f"{calls.bare_head()} {ANY_TEXT}"] if format.calls.is_bare else []
    if format.reasoning and answer.reasoning == "may open" and not lark.first_token(format.reasoning.open):
        excluded.append(f"{_GAP} {quoted(format.reasoning.open.rstrip())} {ANY_TEXT}")
    start = lark.lexeme(" & ".join([ANY_TEXT, *(f"~({each})" for each in excluded)]))
    triggers = {opening: f"{spelled.tag(opening)} {calls.first_mark}" for opening in openings}
    text = lark.lexeme(f"{start} & ~({ANY_TEXT} {either(triggers.values())} {ANY_TEXT})") if triggers else start

    leads, other_parts = [], []
    if in_text := [trigger for opening, trigger in triggers.items() if not lark.first_token(opening)]:
        leads.append(lark.lazy(f"{start} & ({ANY_TEXT} {either(in_text)})"))
    by_token: dict[str, list[str]] = {}
    for opening in openings:
        if token := lark.first_token(opening):
            by_token.setdefault(token, []).append(opening[opening.index(token) :])
    tokens = lark.tokens([*answer.end_tokens, *map(lark.markup.__getitem__, by_token)])
    for token, own in by_token.items():
        leads.append(f"{text} {either(map(lark.tag, own))} {calls.first_mark}")
        if tokens and (format.content or lark.pieces(format.calls.opening)[1:2] == [token]):
            # This token also starts other markup, and the text after it tells which.
            headers = either(lark.tag(lark.pieces(each)[1]) for each in own)
            header = lark.lexeme(f"/(?s:.+)/ & ~({SPACE} {headers} {ANY_TEXT})")
            other_parts.append(f"{text} {lark.literal(token)} {header} {tokens if format.content else ''}")
    if tokens:
        other_parts.append(f"{text} {tokens}")
    if leads:
        lead = lark.rule(either(leads))
        other_parts.append(f"{lead} {calls.unknown()}")
    between = f"{lark.rule(either(other_parts))}*" if other_parts else ""
    sections = [f"{between} {lead} {calls.offered()}"] if leads else []
    if not calls.is_parallel:  # The parser reads nothing after the first call.
        sections += [calls.bare()] if format.calls.is_bare else []
        return lark.rule(f"{between} {text} | {either(sections)} {_answer_end(lark, format)}")
    bare = f"({calls.bare()}){{0,{MAX_CALLS}}}" if format.calls.is_bare else ""
    return lark.rule(f"{bare} {f'{either(sections)}{{0,{MAX_CALLS}}}' if sections else ''} {between} {text}")
