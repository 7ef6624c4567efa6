"""Rewriting a chat so that its template neither refuses nor drops any of it, and leaves every part in its place."""

import hashlib
from itertools import takewhile

from draftmesh.services.gateway.formats.tools import render_tools_as_text
from draftmesh.services.gateway.generation.messages import Effort, Json
from draftmesh.services.gateway.prompt.probing import Abilities

_SHORT_ID_CHARS = 9  # Mistral's templates take no other length.
# For each effort, the template's words to try, nearest first. gpt-oss knows only low, medium and high.
_EFFORTS = {"none": ("none", "low"), "minimal": ("low", "high"), "low": ("low", "high"), "medium": ("medium", "high")}


def adapt(
    messages: list[Json], tools: list[Json], can: Abilities, *, has_tool_variant: bool
) -> tuple[list[Json], list[Json]]:
    messages = _place_system_messages(messages, can)
    if not can.shows_tools or (not tools and has_tool_variant):
        messages, tools = render_tools_as_text(messages, tools, system_role=can.system_role), []
    return [_adapt_message(dict(message), can) for message in _alternating(messages, can)], tools


def reasoning_variables(effort: Effort | None, can: Abilities) -> Json:
    """The switches by which templates turn reasoning on or off."""
    if effort is None or not can.format.reasoning:
        return {}
    words = ("low",) if effort == "none" and can.format.content else _EFFORTS.get(effort, ("high",))
    variables: Json = dict.fromkeys(["enable_thinking", "thinking"], effort != "none")
    return next((variables | own for word in words if can.takes(**(own := {"reasoning_effort": word}))), variables)


def _place_system_messages(messages: list[Json], can: Abilities) -> list[Json]:
    """A later one that the template cannot take joins the turn beside it, which keeps the prefix cached."""
    chat = list(takewhile(lambda message: message["role"] == "system" and can.system_role, messages))
    rest = messages[len(chat) :]
    if len(chat) > 1 and not can.several_system_messages:
        chat = [{"role": "system", "content": "\n\n".join(message["content"] for message in chat)}]
    if can.later_system_messages:
        return chat + rest
    for previous, message in zip([None, *rest], rest, strict=False):
        follows_system = previous and previous["role"] == "system" and message["role"] == "user" == chat[-1]["role"]
        if follows_system or (message["role"] == "system" and chat and chat[-1]["role"] != "assistant"):
            chat[-1] = chat[-1] | {"content": f"{chat[-1]['content']}\n\n{message['content']}"}
        else:
            chat.append(message | {"role": "user"} if message["role"] == "system" else message)
    return chat


def _alternating(messages: list[Json], can: Abilities) -> list[Json]:
    """A message that may not follow the one before it joins that one."""
    turns: list[list[Json]] = []
    for message in messages:
        before, role = turns[-1][0]["role"] if turns else None, message["role"]
        repeats = before == role and role in ("user", "assistant") and not can.repeated_roles
        if repeats or (before == "tool" and role == "user" and not can.user_after_result):
            turns[-1].append(message)
        else:
            turns.append([message])
    return [turn[0] if len(turn) == 1 else _joined(turn) for turn in turns]


def _joined(turn: list[Json]) -> Json:
    parts = {
        key: "\n\n".join(filter(None, (message.get(key) for message in turn)))
        for key in ("content", "reasoning_content")
    }
    calls = [call for message in turn for call in message.get("tool_calls", ())]
    return turn[0] | parts | ({"tool_calls": calls} if calls else {})


def _adapt_message(message: Json, can: Abilities) -> Json:
    calls = message.get("tool_calls", [])
    would_lose = (len(calls) > 1 and not can.several_calls) or (message["content"] and can.needs_calls_as_text)
    if calls and (would_lose or not can.writes_calls):
        written = can.format.calls.write([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
        message["content"] = "\n".join(filter(None, [message["content"], written]))
        del message["tool_calls"]
    if not can.any_call_id and message["role"] == "tool":
        message["tool_call_id"] = _short_id(message.get("tool_call_id", ""))
    if not can.any_call_id and "tool_calls" in message:
        message["tool_calls"] = [call | {"id": _short_id(call["id"])} for call in calls]
    if (reasoning := message.pop("reasoning_content", None)) and (tags := can.format.reasoning):
        if not can.reasoning_key:
            line = "\n" if can.after_reasoning else ""
            message["content"] = (
                f"{tags.open}{line}{reasoning}{line}{tags.close}{can.after_reasoning}{message['content']}"
            )
        elif message["content"] and "tool_calls" in message and not can.text_beside_reasoning:
            message |= {can.reasoning_key: f"{reasoning}\n{message['content']}", "content": ""}
        else:
            message[can.reasoning_key] = reasoning
    return message


def _short_id(call_id: str) -> str:
    return (
        call_id if len(call_id) == _SHORT_ID_CHARS else hashlib.sha256(call_id.encode()).hexdigest()[:_SHORT_ID_CHARS]
    )
