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
_TOOL_DESCRIPTION = "A tool on offer."
_FUNCTION = Function("probe", _TOOL_DESCRIPTION, msgspec.Raw(msgspec.json.encode(_SCHEMA)))
_TOOLS = [_FUNCTION.for_template()]
_QUESTION = {"role": "user", "content": "A question."}
_NEXT_QUESTION = {"role": "user", "content": "One more."}
_ANSWER = {"role": "assistant", "content": "An answer."}
_RULE = {"role": "system", "content": "A rule."}
_SHORT_ID, _THOUGHT = "123456789", "A thought."


def _call(call_id: str = _SHORT_ID, arguments: Json = _ARGUMENTS) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": "probe", "arguments": arguments}}


def _calling(*calls: Json, content: str = "") -> Json:
    return {"role": "assistant", "content": content, "tool_calls": list(calls)}


def _result(call_id: str = _SHORT_ID) -> Json:
    return {"role": "tool", "content": "A result.", "tool_call_id": call_id, "name": "probe"}


class Abilities:
    """What a template can render. Each flag says that it takes a chat of that shape, and keeps all of its text.

    `tokens` are the model's added tokens, and `response_template` is the model's own, if it has one.
    """

    def __init__(self, template: ChatTemplate, tokens: Collection[str], response_template: object = None) -> None:
        self._template = template
        self.has_tool_variant = template.has_tool_variant
        turns = [_QUESTION, _ANSWER, _NEXT_QUESTION]
        self._drops_turns = not all(message["content"] in self._render(turns) for message in turns)
        """If a template leaves out turns of the plainest chat, it does so on purpose, and only the chats
        that it refuses are adapted.
        """
        keeps, one_call = self._keeps, [_QUESTION, _calling(_call()), _result()]
        self.system_role = keeps([_RULE, _QUESTION])
        self.several_system_messages = keeps([_RULE, _RULE | {"content": "Another rule."}, _QUESTION])
        later = self._render([_QUESTION, _ANSWER, _RULE, _NEXT_QUESTION])
        self.later_system_messages = 0 <= later.find(_ANSWER["content"]) < later.find(_RULE["content"])
        self.repeated_roles = keeps([_QUESTION, _NEXT_QUESTION, _ANSWER, _ANSWER | {"content": "More."}, _QUESTION])
        self.empty_answer = keeps([_QUESTION, _ANSWER | {"content": ""}, _NEXT_QUESTION])
        self.answer_first = keeps([_ANSWER, _QUESTION]) and keeps([_ANSWER, _QUESTION], _TOOLS)
        self.system_without_question = not self.system_role or keeps([_RULE, _QUESTION, _ANSWER])
        """Whether the template keeps the system message when the last message is not a user's."""

        prompt, chat = self._render([_QUESTION], _TOOLS), self._render(one_call, _TOOLS)
        self.writes_calls = "probe" in chat.rpartition(_QUESTION["content"])[2].partition("A result.")[0]
        shows_tools = _TOOL_DESCRIPTION in prompt
        self.no_question = keeps([_RULE]) and (not shows_tools or _TOOL_DESCRIPTION in self._render([_RULE], _TOOLS))
        other_id, other_text = _SHORT_ID[::-1], "The second call."
        two_calls = [_QUESTION, _calling(_call(), _call(other_id, {"text": other_text})), _result(), _result(other_id)]
        self.several_calls = other_text in self._render(two_calls, _TOOLS)
        self.any_call_id = keeps([_QUESTION, _calling(_call("call_1")), _result("call_1")], _TOOLS)
        self.user_after_result = keeps([*one_call, _NEXT_QUESTION], _TOOLS)
        self.call_without_result = keeps([*one_call[:2], _NEXT_QUESTION], _TOOLS)
        stray_result = {key: value for key, value in _result().items() if key != "name"}
        self.result_without_call = keeps([_QUESTION, _ANSWER, stray_result], _TOOLS)
        with_text = [_QUESTION, _calling(_call(), content="Let me see."), _result()]
        self.text_beside_calls = keeps(with_text, _TOOLS) and keeps([*with_text, _ANSWER, _NEXT_QUESTION], _TOOLS)
        self.calls_as_text = keeps([_QUESTION, _ANSWER, stray_result, _ANSWER, _NEXT_QUESTION], _TOOLS)
        """Whether the template takes a tool's result after an answer that has its calls only as text."""

        declared = declared_formats(response_template)
        found = self._find_format(prompt, chat, tokens, declared) if shows_tools and chat else None
        self.shows_tools = found is not None
        found = found or PROMPTED
        source = template.source or ""
        known = (tags for tags in REASONING_TAGS if any(tag in source or tag in tokens for tag in tags))
        reasoning = found.reasoning or next((each.reasoning for each in declared), None) or next(known, None)
        self.format = replace(found, reasoning=reasoning)

        history = one_call if self.writes_calls else [_QUESTION, _ANSWER]
        self.reasoning_key = next(
            (
                key
                for key in ("reasoning_content", "thinking", "reasoning")
                if _THOUGHT in self._render([history[0], history[1] | {key: _THOUGHT}, *history[2:]], _TOOLS)
            ),
            None,
        )
        """The key under which the template takes a message's reasoning."""
        self.inlines_reasoning = bool(reasoning and not self.reasoning_key and not found.content)
        """Whether the reasoning goes into the content.

        It does without such a key, unless the format marks the content up too.
        """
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

    def _keeps(self, messages: list[Json], tools: list[Json] | None = None) -> bool:
        chat = self._render(messages, tools)
        return bool(chat) and (self._drops_turns or all(message["content"] in chat for message in messages))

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
