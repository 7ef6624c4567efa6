"""Tokenizer folders with each convention for tool calls, made from the real model's vocabulary."""

import json

import msgspec
from tokenizers import AddedToken, Tokenizer

from draftmesh.services.gateway.formats.parser import AnswerParser
from draftmesh.services.gateway.formats.tools import plan_tool_use
from draftmesh.services.gateway.generation.events import Output
from draftmesh.services.gateway.generation.tools import Tools
from draftmesh.shared.wire import UNDRAFTED, Step

_TURNS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.name }} {{ m.tool_call_id }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}CALL{% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant\n"
)
_BODY = '{"name": "{{ call.function.name }}", "KEY": {{ call.function.arguments | tojson }}}'
_TAGGED = f"<tool_call>\n{_BODY.replace('KEY', 'arguments')}\n</tool_call>"
_XML = (
    "<tool_call>\n<function={{ call.function.name }}>{% for key, value in call.function.arguments.items() %}"
    "{{ '\\n<parameter=' ~ key ~ '>\\n' }}{{ value if value is string else value | tojson }}{{ '\\n</parameter>' }}"
    "{% endfor %}{{ '\\n</function>\\n</tool_call>' }}"
)
# Like Qwen3.5's: it opens the reasoning itself, and refuses a system message that is not the first.
_THINKING = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('Too late.') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}{{ '<think>\\n' ~ (m.reasoning_content or '') ~ '\\n</think>\\n\\n' }}{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}{{ '\\n' if not loop.first else '\\n\\n' if m.content }}"
    f"{_XML}{{% endfor %}}<|im_end|>{{% endfor %}}<|im_start|>assistant\n"
    "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}"
)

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
    if kind == "thinking":
        tokenizer.add_tokens(["</think>", "<tool_call>", "</tool_call>"])
        tokenizer.add_special_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"])
    if kind in ("added tags", "special tags"):
        tags = ("<tool_call>", "</tool_call>")
        tokenizer.add_tokens([AddedToken(tag, special=kind == "special tags", normalized=False) for tag in tags])
    tokenizer.save(str(folder / "tokenizer.json"))
    call = _BODY.replace("KEY", "parameters") if kind == "llama" else _TAGGED
    (folder / "chat_template.jinja").write_text(_THINKING if kind == "thinking" else _TURNS.replace("CALL", call))
    return folder


def steps_of(tokenizer, text, size=3, finish_reason="stop"):
    """A scripted worker's frames, with `size` tokens in each."""
    ids = tokenizer.encode(text + "<|im_end|>" * (finish_reason == "stop")).ids
    runs = [ids[start : start + size] for start in range(0, len(ids), size)]
    steps = [Step(tokens=run, sources=[UNDRAFTED] * len(run)) for run in runs]
    steps[-1].finish_reason = finish_reason
    return steps


def parse(format, pieces, functions=(), *, in_reasoning=False, parallel=True):
    """The reasoning, the text, the calls as (name, arguments), and whether those are complete."""
    use = plan_tool_use(parsed_tools(*functions), "auto", parallel)
    parser, output = AnswerParser(format, use, in_reasoning=in_reasoning), Output(0, True)
    for count, piece in enumerate(pieces, 1):
        output.parts += parser.push(piece, last=count == len(pieces))
    assert all(call.id and call.name for call in output.tool_calls)
    return output.reasoning, output.text, [(call.name, call.arguments) for call in output.tool_calls], parser.called
