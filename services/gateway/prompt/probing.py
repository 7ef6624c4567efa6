"""Finding out what a chat template can render, and in which format its model answers, by rendering small chats."""

import re
from collections.abc import Collection
from dataclasses import replace

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.formats.built_in import BUILT_IN, KNOWN_BY_TAG, PROMPTED, REASONING_TAGS
from draftmesh.services.gateway.formats.declared import declared_formats
from draftmesh.services.gateway.formats.format import Format
from draftmesh.services.gateway.formats.parser import AnswerParser
from draftmesh.services.gateway.formats.tools import ToolUse
from draftmesh.services.gateway.generation.events import Output
from draftmesh.services.gateway.generation.messages import ChatOptions, Json
from draftmesh.services.gateway.generation.tools import Function
from draftmesh.services.gateway.prompt.template import ChatTemplate

_ARGUMENTS = {"count": 1, "text": "a b"}
_SCHEMA = {
    "type": "object",
    "properties": {"count": {"type": "integer", "description": "n"}, "text": {"type": "string", "description": "t"}},
}
_FUNCTION = Function("probe", "A tool on offer.", msgspec.Raw(msgspec.json.encode(_SCHEMA)))
_TOOLS = [_FUNCTION.for_template()]
_QUESTION = {"role": "user", "content": "A question."}
_SHORT_ID, _THOUGHT = "123456789", "A thought."


def _said(role: str, content: str) -> Json:
    return {"role": role, "content": content}


def _call(call_id: str = _SHORT_ID, count: int = 1, **fields: str) -> list[Json]:
    """A question, its calls and a result."""
    call = {"id": call_id, "type": "function", "function": {"name": "probe", "arguments": _ARGUMENTS}}
    result = _said("tool", "A result.") | {"tool_call_id": call_id, "name": "probe"}
    return [_QUESTION, _said("assistant", "") | {"tool_calls": [call] * count} | fields, result]


class Abilities:
    """`tokens` are the model's added ones, and `response_template` is its own, if it has one."""

    def __init__(self, template: ChatTemplate, tokens: Collection[str], response_template: object = None) -> None:
        self._template = template
        self.system_role = bool(self._render([_said("system", "!"), _QUESTION]))
        several = self._render([_said("system", "Rule 1."), _said("system", "Rule 2."), _QUESTION])
        self.several_system_messages = "Rule 1." in several and "Rule 2." in several
        later = self._render([_QUESTION, _said("assistant", "Yes."), _said("system", "Rule 1."), _QUESTION])
        self.later_system_messages = 0 <= later.find("Yes.") < later.find("Rule 1.")

        self.repeated_roles = bool(self._render([_QUESTION, _QUESTION, *[_said("assistant", "Yes.")] * 2, _QUESTION]))

        prompt, chat = self._render([_QUESTION], _TOOLS), self._render(_call(), _TOOLS)
        self.writes_calls = "probe" in chat.rpartition(_QUESTION["content"])[2].partition("A result.")[0]
        self.several_calls = bool(self._render(_call(count=2), _TOOLS))
        self.any_call_id = bool(self._render(_call("call_1"), _TOOLS))
        self.user_after_result = bool(self._render([*_call(), _QUESTION], _TOOLS))
        plain_call = [_QUESTION, _said("assistant", "Yes."), _call()[-1], _said("assistant", "No."), _QUESTION]
        self.needs_calls_as_text = "Yes." not in self._render(_call(content="Yes."), _TOOLS) and bool(
            self._render(plain_call, _TOOLS)
        )
        """It would drop the text beside a call, and takes a result after an answer without calls."""
        declared = declared_formats(response_template)
        found = self._find_format(prompt, chat, tokens, declared) if "A tool on offer." in prompt and chat else None
        self.shows_tools = found is not None
        found = found or PROMPTED
        source = template.source or ""
        known = (tags for tags in REASONING_TAGS if any(tag in source or tag in tokens for tag in tags))
        reasoning = found.reasoning or next((each.reasoning for each in declared), None) or next(known, None)
        self.format = replace(found, reasoning=reasoning)

        history = [_QUESTION, _said("assistant", "Yes.")] if not self.writes_calls else _call()
        self.reasoning_key = next(
            (
                key
                for key in ("reasoning_content", "thinking", "reasoning")
                if _THOUGHT in self._render([history[0], history[1] | {key: _THOUGHT}, *history[2:]], _TOOLS)
            ),
            None,
        )
        """Where a message's reasoning goes; None for into its content."""
        both = {"content": "Yes.", self.reasoning_key or "reasoning_content": _THOUGHT}
        self.text_beside_reasoning = not self.writes_calls or bool(self._render(_call(**both), _TOOLS))  # type: ignore[arg-type]
        gaps = re.findall(re.escape(reasoning.close) + r"((?:\\n|\n)*)['\"]", source) if reasoning else []
        self.after_reasoning: str = max(gaps, key=len, default="").replace("\\n", "\n")

    def takes(self, **variables: object) -> bool:
        return bool(self._render([_QUESTION], variables=variables))

    def _find_format(self, prompt: str, chat: str, tokens: Collection[str], declared: list[Format]) -> Format | None:
        declared = [each for each in declared if each.calls is not PROMPTED.calls]
        if not self.writes_calls:
            known = (BUILT_IN[name] for tag, name in KNOWN_BY_TAG.items() if tag in prompt or tag in tokens)
            return next(iter(declared), None) or next(known, None)
        # A bare call counts only at the start of an answer, which is where the chat leaves the prompt.
        shared = next((i for i, pair in enumerate(zip(prompt, chat, strict=False)) if len(set(pair)) > 1), len(prompt))
        answers = chat.rpartition(_QUESTION["content"])[2], chat[shared:]
        readers = [each for each in (*declared, *BUILT_IN.values()) if any(_reads(each, answer) for answer in answers)]
        exact = (each for each in readers if each.calls.write([("probe", _ARGUMENTS)]) in chat)
        return next(exact, None) or next(iter(readers), None)

    def _render(self, messages: list[Json], tools: list[Json] | None = None, variables: Json | None = None) -> str:
        try:
            return self._template.render(messages, tools or [], ChatOptions(variables=variables or {}))
        except DraftmeshError:
            return ""


def _reads(format: Format, answer: str) -> bool:
    parser = AnswerParser(format, ToolUse([_FUNCTION], [_FUNCTION], required=False, parallel=False))
    calls = Output(0, True, parser.push(answer, last=True)).tool_calls
    try:
        return parser.called and msgspec.json.decode(calls[0].arguments) == _ARGUMENTS
    except msgspec.DecodeError:
        return False
