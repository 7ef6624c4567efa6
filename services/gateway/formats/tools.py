"""What a request allows the model to call, and tools for a template that has none."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.generation.messages import Json
from draftmesh.services.gateway.generation.tools import Function, NamedChoice, Tool, ToolChoice, check_schema_size


@dataclass(frozen=True)
class ToolUse:
    """What the model may do with tools in one answer."""

    in_prompt: list[Function]
    callable: list[Function]
    required: bool
    parallel: bool


def plan_tool_use(tools: Sequence[Tool], choice: ToolChoice, parallel: bool) -> ToolUse | None:
    """Returns None if the answer is to be text. The model is then not told of the tools."""
    functions = [tool.function for tool in tools]
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if not functions:
        raise DraftmeshError("`tool_choice` asks for a call, but there are no `tools`.", param="tool_choice")
    [(name, count)] = Counter(function.name for function in functions).most_common(1)
    if count > 1:
        raise DraftmeshError(f"{count} tools have the name `{name}`.", param="tools")
    check_schema_size(sum(len(function.parameters) for function in functions), "tools")
    if isinstance(choice, str):
        return ToolUse(functions, functions, required=choice == "required", parallel=parallel)
    is_named = isinstance(choice, NamedChoice)
    mode, chosen = (
        ("required", [choice])
        if isinstance(choice, NamedChoice)
        else (choice.allowed_tools.mode, choice.allowed_tools.tools)
    )
    names = {each.function.name for each in chosen}
    if unknown := names.difference(function.name for function in functions):
        raise DraftmeshError(f"No tool has the name `{min(unknown)}`.", param="tool_choice")
    allowed = [function for function in functions if function.name in names]
    return ToolUse(functions, allowed, required=mode == "required", parallel=parallel and not is_named)


def render_tools_as_text(messages: list[Json], tools: list[Json], *, system_role: bool) -> list[Json]:
    """Returns the chat for a template without tools, in which the tools, their calls and the results are all text."""
    chat: list[Json] = []
    for previous, message in zip([None, *messages], messages, strict=False):
        role, lines = message["role"], [message["content"]] if message["content"] else []
        lines += [_line(call["function"]) for call in message.get("tool_calls", ())]
        text = "\n".join(lines)
        if role == "tool":
            role, text = "user", result_as_text(text)
        if previous and "tool" in (previous["role"], message["role"]) and chat[-1]["role"] == role:
            chat[-1]["content"] += f"\n\n{text}"  # Many templates insist that roles alternate.
        else:
            chat.append(
                {key: message[key] for key in message.keys() & {"name", "reasoning_content"}}
                | {"role": role, "content": text}
            )
    if not tools:
        return chat
    instructions = "\n".join(
        [
            "You can call these functions:",
            *(_line(tool["function"]) for tool in tools),
            'Write each call on a line of its own, as {"name": <function name>, "arguments": <JSON object>}.',
        ]
    )
    if chat[0]["role"] == "system":
        chat[0]["content"] += f"\n\n{instructions}"
    elif system_role:
        chat.insert(0, {"role": "system", "content": instructions})
    else:
        chat[0]["content"] = f"{instructions}\n\n{chat[0]['content']}"
    return chat


def result_as_text(result: str) -> str:
    return f"The function returned:\n{result}"


def _line(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
