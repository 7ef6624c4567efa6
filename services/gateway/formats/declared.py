"""A model's own `response_template`, in transformers' declarative format, as a `Format`."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec

from draftmesh.services.gateway.formats.built_in import BUILT_IN, PROMPTED
from draftmesh.services.gateway.formats.format import GEMMA_QUOTE, CallFormat, Format, ParameterTags, Tags

_GROUP = re.compile(r"\(\?P<\w+>(?:\[(?:\\.|[^\]])*\]|\\.|[^()])*\)")
_SPACE = re.compile(r"\\s[*+?]|\\n[*?]")
_SLOT, _GAP = "\0", "\1"


class _Field(msgspec.Struct):
    open: str | list[str] = ""
    open_pattern: str | None = None
    close: str | list[str] = ""
    close_pattern: str | None = None
    content: str = "text"
    content_args: dict[str, Any] = {}

    def tags(self, gap: str) -> tuple[list[str], str]:
        """Returns the opening tag, cut in two at the function's name if it has one, and the closing tag."""
        opening = _literals(self.open_pattern, gap) if self.open_pattern else [_first(self.open)]
        [closing] = _literals(self.close_pattern, gap) if self.close_pattern else [_first(self.close)]
        return [opening[0].lstrip(), *opening[1:]], closing.rstrip()


class _Template(msgspec.Struct):
    fields: dict[str, _Field]


def declared_formats(template: object) -> list[Format]:
    """Returns the formats that `template` could mean, which differ in white space.

    The list is empty if the template's patterns need more of the regular expression syntax than we read.
    """
    try:
        fields = msgspec.convert(template, _Template).fields
        reasoning = None
        if field := fields.get("reasoning_content") or fields.get("thinking"):
            [opening], closing = field.tags("")
            reasoning = Tags(opening, closing) if opening and closing else None
        calls = list(_call_formats(fields["tool_calls"])) if "tool_calls" in fields else [PROMPTED.calls]
    except (msgspec.ValidationError, ValueError, KeyError, TypeError):
        return []
    return [Format(calls=each, reasoning=reasoning) for each in calls]


def _call_formats(field: _Field) -> Iterator[CallFormat]:
    for gap in ("\n", ""):
        (opening, *after_name), closing = field.tags(gap)
        common = {"open": opening, "after_name": "".join(after_name), "close": closing, "separator": gap}
        named = CallFormat(arguments="json", **common)  # type: ignore[arg-type]
        if field.content == "python-call-list":
            yield replace(BUILT_IN["lfm2"].calls, section=Tags(f"{opening}[", f"]{closing}"))
        elif field.content == "xml-inline":
            before_key, before_value, after_value = _literals(field.content_args["tag_pattern"], gap)
            yield replace(
                named,
                arguments="tags",
                parameter=ParameterTags(gap + before_key, before_value, after_value),
                close=gap + closing,
            )
        elif [GEMMA_QUOTE] * 2 in field.content_args.get("string_delims", ()):
            yield replace(named, arguments="gemma")
        elif after_name:
            yield named
        else:
            yield replace(named, arguments="object", open=opening.rstrip() + gap, close=gap + closing.lstrip())


def _first(literals: str | list[str]) -> str:
    return literals if isinstance(literals, str) else "".join(literals[:1])


def _literals(pattern: str, gap: str) -> list[str]:
    """Returns the text around a pattern's named groups, with `gap` in place of any white space."""
    pattern = _SPACE.sub(_GAP, _GROUP.sub(_SLOT, pattern))
    if re.search(r"[][(){}|*+?.^$]|\\[^n\W]", re.sub(r"\\\W", "", pattern)):
        raise ValueError(pattern)
    return re.sub(r"\\(.)", r"\1", pattern.replace(r"\n", "\n")).replace(_GAP, gap).split(_SLOT)
