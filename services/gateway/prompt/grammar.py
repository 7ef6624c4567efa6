"""`response_format` and the tools as a grammar of the whole answer. The worker compiles it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.formats.format import CallFormat, Format, Tags, fill
from draftmesh.services.gateway.formats.tools import ToolUse
from draftmesh.services.gateway.generation.messages import MAX_CALLS, Json
from draftmesh.services.gateway.prompt.call_grammar import CallGrammar
from draftmesh.services.gateway.prompt.lark import ANY_TEXT, Lark, quoted
from draftmesh.shared.wire import Grammar

Reasoning = Literal["open", "may open", "closed"]
"""At the start of the answer."""

_GAP = r"/\n{1,2}/?"
_BARE_CALL = r'/\s*\{\s*"name"\s*:\s*"[^"]*"\s*,\s*"(parameters|arguments)"(?s:.*)/'


@dataclass(frozen=True)
class Answer:
    """What a grammar must know of the model, and of where its prompt ends."""

    format: Format
    markup: Mapping[str, int]
    end_tokens: Collection[int] = ()
    reasoning: Reasoning = "closed"


def grammar_for(schema: Json | None, use: ToolUse | None, answer: Answer) -> Grammar | None:
    """None if any output will do. Reasoning is left free, and the rest of the grammar starts after it."""
    if use is None and schema is None:
        return None
    lark, format = Lark(answer.markup), answer.format
    may_write_text = bool(use and not use.required and schema is None)
    text_open = f"({lark.literal(fill(format.content.open))})?" if format.content else ""
    options = []
    if schema is not None and not (use and use.required):
        if use and format.calls.is_bare:
            raise DraftmeshError(
                "This model writes calls as bare JSON, which cannot be told from an answer in `response_format`; "
                "leave that out, or set `tool_choice`.",
                param="response_format",
            )
        options.append(f"{text_open} {lark.json(schema)}")
    if use:
        calls = _calls(lark, format.calls, use)
        after_text = f"({lark.literal(format.content.close)})?" if format.content else ""
        options.append(f"{after_text} {_openings(lark, format)} {calls}")
        if may_write_text:
            options.append(f"{text_open} {_text_and_calls(lark, answer, calls)}")
        if may_write_text and format.preamble:
            options.append(f"{lark.literal(format.preamble)} {_text_and_calls(lark, answer, calls)}")
    body = lark.rule(" | ".join(options))
    if answer.reasoning != "closed" and format.reasoning:
        thought = f"{_reasoning(lark, answer, format.reasoning)} {'' if may_write_text else _GAP} {body}"
        body = thought if answer.reasoning == "open" else f"{thought} | {body}"
    param = "tools" if use and (use.required or schema is None) else "response_format"
    is_optional = may_write_text and not any(function.strict for function in use.callable) if use else False
    return Grammar(lark.source(body), param, lark.fallbacks, is_optional)


def _calls(lark: Lark, calls: CallFormat, use: ToolUse) -> str:
    """All that follows the first call's opening."""
    bodies = " | ".join(lark.rule(CallGrammar(lark, calls, function).body()) for function in use.callable)
    call = lark.rule(f"({bodies}) {lark.literal(calls.close)}")
    more = f"({lark.literal(calls.separator + fill(calls.open))} {call}){{0,{MAX_CALLS - 1}}}"
    return lark.rule(f"{call} {more if use.parallel and calls.parallel else ''} {lark.literal(calls.section.close)}")


def _openings(lark: Lark, format: Format) -> str:
    """Where text is a part of its own, no text can turn into a call, so every opening is listed here."""
    openings = [format.calls.opening, *(format.calls.other_openings if format.content else ())]
    return f"({' | '.join(lark.literal(fill(opening)) for opening in openings)})"


def _reasoning(lark: Lark, answer: Answer, tags: Tags) -> str:
    opening = "" if answer.reasoning == "open" else tags.open
    if (end := _first_token(lark, tags.close)) is None:
        start = f"{_GAP} {quoted(opening)}" if opening else ""
        return lark.rule(f"{start} {ANY_TEXT} {quoted(tags.close)}", lazy=True)
    # Some models start a call without ending their reasoning. Without that token, they end it first.
    call = _first_token(lark, fill(answer.format.calls.opening))
    text = lark.free_text([*answer.end_tokens, *(lark.markup[token] for token in (end, call) if token)])
    return f"{_GAP * bool(opening)} {lark.literal(opening)} {text} {lark.literal(tags.close[tags.close.index(end) :])}"


def _text_and_calls(lark: Lark, answer: Answer, calls: str) -> str:
    """Text is whatever the parser would not take for a call or for reasoning."""
    format, opening = answer.format, fill(answer.format.calls.opening)
    token = _first_token(lark, opening)
    parts = (_first_token(lark, fill(literal)) for literal in format.text_literals() if format.content)
    without = [*answer.end_tokens, *(lark.markup[each] for each in (token, *parts) if each)]
    text = ANY_TEXT
    if format.reasoning and answer.reasoning == "may open" and not _first_token(lark, format.reasoning.open):
        text += rf" & ~({_GAP} {quoted(format.reasoning.open)} {ANY_TEXT})"
    if format.calls.is_bare:
        return f"{lark.free_text(without, f'{text} & ~{_BARE_CALL}')} | /\\s{{1,4}}/ {lark.literal(opening)} {calls}"
    if format.content:
        spelled_out = (each for each in format.calls.other_openings if not _first_token(lark, each))
        free = lark.free_text(without, ANY_TEXT + "".join(f" & ~({quoted(each)} {ANY_TEXT})" for each in spelled_out))
        return f"{free} ({lark.literal(format.content.close)} ({_openings(lark, format)} {calls})?)?"
    options = [lark.free_text(without, text)]
    if token:
        free = lark.free_text(without, f"{text} & ~({ANY_TEXT} {quoted(token)} {ANY_TEXT})")
        options = [f"{free} ({lark.literal(opening[opening.index(token) :])} {calls})?"]
    for spelled in (each for each in (opening, *format.calls.other_openings) if not _first_token(lark, each)):
        tag = re.split(r"(?<=[>\]])", spelled)[0]
        lead = lark.rule(f"({text}) & ({ANY_TEXT} {quoted(tag)})", lazy=True)
        options.append(f"{lark.free_text(without, text, last=lead)} {lark.literal(spelled.removeprefix(tag))} {calls}")
    return f"({' | '.join(options)})"


def _first_token(lark: Lark, literal: str) -> str | None:
    return next((piece for piece in lark.pieces(literal) if piece in lark.markup), None)
