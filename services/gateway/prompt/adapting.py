"""Rewriting a chat so that its template neither refuses nor drops any of it, and leaves every part in its place."""

import hashlib
import json
import re
import secrets
from itertools import takewhile

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.formats.format import Format
from draftmesh.services.gateway.formats.scanner import pattern_of
from draftmesh.services.gateway.formats.schemas import as_list, as_schema, properties_of, types_of
from draftmesh.services.gateway.formats.tools import render_tools_as_text, result_as_text
from draftmesh.services.gateway.generation.messages import ChatOptions, Effort, Json
from draftmesh.services.gateway.prompt.probing import Abilities
from draftmesh.services.gateway.prompt.template import ChatTemplate

_SHORT_ID_CHARS = 9  # Mistral's templates take no other length.
# For each effort, the template's words to try, nearest first. gpt-oss knows only low, medium and high.
_EFFORTS = {"none": ("none", "low"), "minimal": ("low", "high"), "low": ("low", "high"), "medium": ("medium", "high")}
_MARK = f"x{secrets.randbits(128)}x"
_CARRIED_TEXT = f"{_MARK}([0-9a-f]*){_MARK}"


def render_adapted(
    template: ChatTemplate, messages: list[Json], tools: list[Json], can: Abilities, options: ChatOptions
) -> str:
    messages, tools = adapt(messages, tools, can)
    try:
        chat = template.render(messages, tools, options)
    except DraftmeshError:
        if not tools:
            raise
        chat = template.render(messages, list(map(_with_flat_parameters, tools)), options)
    return _place_carried_texts(chat, can.format) if _MARK in chat else chat


def adapt(messages: list[Json], tools: list[Json], can: Abilities) -> tuple[list[Json], list[Json]]:
    if not can.empty_answer:
        messages = [message for message in messages if not _is_empty_answer(message, can)] or messages
    messages = _starting_with_a_user(_place_system_messages(messages, can), can)
    if not can.shows_tools or (not tools and can.has_tool_variant):
        messages, tools = render_tools_as_text(messages, tools, system_role=can.system_role), []
    messages = _alternating(_calls_with_their_results(messages, can), can)
    if not can.system_without_question and messages[-1]["role"] != "user":
        messages = _system_in_last_question(messages)
    return [_adapt_message(dict(message), can) for message in messages], tools


def reasoning_variables(effort: Effort | None, can: Abilities) -> Json:
    """Returns the variables by which templates turn reasoning on or off."""
    if effort is None or not can.format.reasoning:
        return {}
    words = ("low",) if effort == "none" and can.format.content else _EFFORTS.get(effort, ("high",))
    variables: Json = dict.fromkeys(["enable_thinking", "thinking"], effort != "none")
    return next((variables | own for word in words if can.takes(**(own := {"reasoning_effort": word}))), variables)


def _is_empty_answer(message: Json, can: Abilities) -> bool:
    has_inline_reasoning = message.get("reasoning_content") and can.inlines_reasoning
    return message["role"] == "assistant" and not (
        message["content"] or "tool_calls" in message or has_inline_reasoning
    )


def _place_system_messages(messages: list[Json], can: Abilities) -> list[Json]:
    """A later system message that the template cannot take joins the turn beside it, which keeps the prefix cached."""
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


def _starting_with_a_user(messages: list[Json], can: Abilities) -> list[Json]:
    """Where the template demands a user's turn and the chat has none, the last instruction becomes that turn."""
    start = len(list(takewhile(lambda message: message["role"] == "system", messages)))
    has_user = any(message["role"] == "user" for message in messages)
    if (can.answer_first or messages[start]["role"] == "user") if has_user else can.no_question:
        return messages
    if start and not has_user:
        return [*messages[: start - 1], messages[start - 1] | {"role": "user"}, *messages[start:]]
    return [*messages[:start], {"role": "user", "content": "(The conversation starts.)"}, *messages[start:]]


def _system_in_last_question(messages: list[Json]) -> list[Json]:
    """Moves the system message into the last question.

    Mistral Nemo's template does so only while that question is the last message.
    """
    questions = [i for i, message in enumerate(messages) if message["role"] == "user"]
    if messages[0]["role"] != "system" or not questions:
        return messages
    question = messages[last := questions[-1]]
    joined = question | {"content": f"{messages[0]['content']}\n\n{question['content']}"}
    return [*messages[1:last], joined, *messages[last + 1 :]]


def _calls_with_their_results(messages: list[Json], can: Abilities) -> list[Json]:
    """Gives each call a result and each result a call, where the template needs that.

    Clients that shorten or interrupt a run leave calls without results, and results without calls.
    """
    rounds: list[tuple[Json, list[Json]]] = []
    for message in messages:
        if message["role"] == "tool" and rounds and "tool_calls" in rounds[-1][0]:
            rounds[-1][1].append(message)
        elif message["role"] == "tool" and not can.result_without_call:
            rounds.append(({"role": "user", "content": result_as_text(message["content"])}, []))
        else:
            rounds.append((message, []))
    chat = []
    for number, (message, results) in enumerate(rounds, 1):
        calls = message.get("tool_calls", [])
        if calls and not results and number < len(rounds) and not can.call_without_result:
            results = [{"role": "tool", "content": "(No result.)", "tool_call_id": call["id"]} for call in calls]
        splits = len(calls) > 1 and can.writes_calls and not can.several_calls
        chat += _one_call_at_a_time(message, results) if splits else [message, *results]
    return chat


def _one_call_at_a_time(message: Json, results: list[Json]) -> list[Json]:
    """Splits parallel calls into turns.

    Each call gets the result with its id, or else the next result that has no call's id.
    """
    ids = {call["id"] for call in message["tool_calls"]}
    chat: list[Json] = []
    results = list(results)
    for call in message["tool_calls"]:
        chat.append(({"role": "assistant", "content": ""} if chat else message) | {"tool_calls": [call]})
        own = [result for result in results if result.get("tool_call_id") == call["id"]]
        for result in (own or [result for result in results if result.get("tool_call_id") not in ids])[:1]:
            results.remove(result)
            chat.append(result)
    return chat + results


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
    would_lose_text = calls and message["content"] and not can.text_beside_calls
    if calls and (not can.writes_calls or (would_lose_text and (can.calls_as_text or can.format.calls.is_bare))):
        written = can.format.calls.write([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
        message["content"] = "\n".join(filter(None, [message["content"], written]))
        del message["tool_calls"]
    # The text passes through the template inside the first call's name, and `_place_carried_texts` takes it out.
    elif would_lose_text:
        function = calls[0]["function"]
        name = f"{_MARK}{message['content'].encode().hex()}{_MARK}{function['name']}"
        message |= {"content": "", "tool_calls": [calls[0] | {"function": function | {"name": name}}, *calls[1:]]}
    if not can.any_call_id and message["role"] == "tool":
        message["tool_call_id"] = _short_id(message.get("tool_call_id", ""))
    if not can.any_call_id and "tool_calls" in message:
        message["tool_calls"] = [call | {"id": _short_id(call["id"])} for call in message["tool_calls"]]
    if (reasoning := message.pop("reasoning_content", None)) and (tags := can.format.reasoning):
        if can.reasoning_key:
            message[can.reasoning_key] = reasoning
        elif can.inlines_reasoning:
            line = "\n" if can.after_reasoning else ""
            thought = f"{tags.open}{line}{reasoning}{line}{tags.close}{can.after_reasoning}"
            message["content"] = thought + message["content"]
    return message


def _place_carried_texts(chat: str, format: Format) -> str:
    """Moves each text from the name of a call to before that call's opening, where the model writes it."""

    def placed(match: re.Match[str]) -> str:
        text = bytes.fromhex(match[2]).decode()
        return (f"{format.preamble}{text}{format.content.close}" if format.content else text) + match[1]

    openings = "|".join(map(pattern_of, (format.calls.opening, *format.calls.other_openings)))
    return re.sub(_CARRIED_TEXT, "", re.sub(f"( ?(?:{openings})(?s:.{{0,32}}?)){_CARRIED_TEXT}", placed, chat))


def _with_flat_parameters(tool: Json) -> Json:
    """Gives each parameter one plain type and its schema in words, for a template that fails on the schema's shape."""
    root = tool["function"]["parameters"]
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}

    def flat(schema: Json) -> Json:
        rest = {key: value for key, value in schema.items() if key != "description"}
        spelled = json.dumps(rest | (definitions if "$ref" in json.dumps(rest) else {}), ensure_ascii=False)
        kind = min(types_of(schema, root) - {"null"}, default="string")
        described = {"type": kind, "description": f"{schema.get('description', '')} Schema: {spelled}".lstrip()}
        return described | ({"items": {"type": "string"}} if kind == "array" else {})

    properties = {key: flat(as_schema(schema)) for key, schema in properties_of(root).items()}
    parameters = {"type": "object", "properties": properties, "required": as_list(root.get("required"))}
    return tool | {"function": tool["function"] | {"parameters": parameters}}


def _short_id(call_id: str) -> str:
    return (
        call_id if len(call_id) == _SHORT_ID_CHARS else hashlib.sha256(call_id.encode()).hexdigest()[:_SHORT_ID_CHARS]
    )
