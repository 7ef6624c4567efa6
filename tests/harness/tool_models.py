"""Tokenizer folders with each convention for tool calls, made from the real model's vocabulary."""

import json

import msgspec
from tokenizers import AddedToken, Tokenizer

from draftmesh.services.gateway.generation.tools import Tools

_TURNS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.name }} {{ m.tool_call_id }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}CALL{% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant\n"
)
_BODY = '{"name": "{{ call.function.name }}", "KEY": {{ call.function.arguments | tojson }}}'
_TAGGED = f"<tool_call>\n{_BODY.replace('KEY', 'arguments')}\n</tool_call>"

KINDS = ["spelled tags", "added tags", "special tags", "llama"]

WEATHER = {
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "enum": ["Paris", "Oslo"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
CLOCK = {"name": "clock", "description": "The time now."}


def offered(*functions):
    return [{"type": "function", "function": function} for function in functions]


def parsed_tools(*functions):
    return msgspec.json.decode(json.dumps(offered(*functions)), type=Tools)


def tool_folder(smollm, folder, kind):
    tokenizer = Tokenizer.from_file(str(smollm / "tokenizer.json"))
    tokenizer.add_tokens(["<think>"])
    if kind in ("added tags", "special tags"):
        tags = ("<tool_call>", "</tool_call>")
        tokenizer.add_tokens([AddedToken(tag, special=kind == "special tags", normalized=False) for tag in tags])
    tokenizer.save(str(folder / "tokenizer.json"))
    call = _BODY.replace("KEY", "parameters") if kind == "llama" else _TAGGED
    (folder / "chat_template.jinja").write_text(_TURNS.replace("CALL", call))
    return folder
