"""The formats of known families. A model gets the one that reads what its chat template writes.

Models                                         A call
Qwen2.5, Qwen3, Hermes, SmolLM3, Granite 4     <tool_call>{"name": ..., "arguments": ...}</tool_call>
Qwen3-Coder, Qwen3.5 and 3.6                   <tool_call><function=...><parameter=...>...
GLM, MiniMax, DeepSeek V3.2 and V4, Kimi K3    Other tags around each parameter
Gemma 4                                        <|tool_call>call:name{key:...}
gpt-oss                                        A message to `functions.name`; one call in an answer
Mistral, Granite 3, Kimi K2                    JSON after a control token
LFM2, OLMo 3, Llama 4                          name(key=...)
Llama 3                                        {"name": ..., "parameters": ...} as the whole answer
A template without tools                       {"name": ..., "arguments": ...}
"""

from dataclasses import replace

from draftmesh.services.gateway.formats.format import CallFormat, Format, ParameterTags, Tags

THINK = Tags("<think>", "</think>")
REASONING_TAGS = (
    Tags("<|channel>thought\n", "<channel|>"),
    Tags("[THINK]", "[/THINK]"),
    Tags("<seed:think>", "</seed:think>"),
    THINK,
)

_BAR = "\uff5c"
_GLM = CallFormat(
    arguments="tags",
    open="<tool_call>",
    parameter=ParameterTags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    close="</tool_call>",
)


def _deepseek_tag(name: str) -> str:
    return f"<{_BAR}{name.replace(' ', chr(0x2581))}{_BAR}>"


_DEEPSEEK = CallFormat(
    arguments="json",
    section=Tags(_deepseek_tag("tool calls begin"), _deepseek_tag("tool calls end")),
    open=_deepseek_tag("tool call begin"),
    after_name=_deepseek_tag("tool sep"),
    close=_deepseek_tag("tool call end"),
)


def _dsml(section: str, space: str = "") -> CallFormat:
    dsml = f"{_BAR}DSML{_BAR}{space}"
    return CallFormat(
        arguments="tags",
        section=Tags(f"<{dsml}{section}>\n", f"\n</{dsml}{section}>"),
        open=f'<{dsml}invoke name="',
        after_name='">',
        parameter=ParameterTags(f'\n<{dsml}parameter name="', '" string="{string}">', f"</{dsml}parameter>"),
        close=f"\n</{dsml}invoke>",
        separator="\n",
    )


_CALLS = {
    "hermes": CallFormat(arguments="object", open="<tool_call>\n", close="\n</tool_call>", separator="\n"),
    "qwen-xml": CallFormat(
        arguments="tags",
        open="<tool_call>\n<function=",
        other_openings=("<function=",),
        after_name=">",
        parameter=ParameterTags("\n<parameter=", ">\n", "\n</parameter>"),
        close="\n</function>\n</tool_call>",
        separator="\n",
    ),
    "glm-4.5": replace(
        _GLM,
        parameter=ParameterTags("\n<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),
        close="\n</tool_call>",
        separator="\n",
    ),
    "glm": _GLM,
    "gemma-4": CallFormat(arguments="gemma", open="<|tool_call>call:", close="<tool_call|>"),
    "mistral": CallFormat(
        arguments="json", open="[TOOL_CALLS]", after_name="{any}[ARGS]", other_after_names=("[CALL_ID]{id}[ARGS]",)
    ),
    "mistral-list": CallFormat(arguments="object", section=Tags("[TOOL_CALLS][", "]"), separator=", ", has_id=True),
    "granite-3": CallFormat(
        arguments="object", section=Tags("<|tool_call|>[", "]"), other_openings=("<tool_call>[",), separator=", "
    ),
    "lfm2": CallFormat(arguments="python", section=Tags("<|tool_call_start|>[", "]<|tool_call_end|>"), separator=", "),
    "olmo-3": CallFormat(arguments="python", section=Tags("<function_calls>", "</function_calls>"), separator="\n"),
    "deepseek-v3": replace(
        _DEEPSEEK,
        open=f"{_DEEPSEEK.open}function{_DEEPSEEK.after_name}",
        after_name="\n```json\n",
        close=f"\n```{_DEEPSEEK.close}",
        separator="\n",
    ),
    "deepseek-v3.1": _DEEPSEEK,
    "deepseek-v3.2": _dsml("function_calls"),
    "deepseek-v4": _dsml("tool_calls"),
    "deepseek-v4.1": _dsml("calls", " "),
    "kimi-k2": CallFormat(
        arguments="json",
        section=Tags("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        open="{any}<|tool_call_begin|>functions.",
        other_openings=("<|tool_calls_section_begin|><|tool_call_begin|>",),
        after_name=":{index}<|tool_call_argument_begin|>",
        close="<|tool_call_end|>",
    ),
    "minimax": CallFormat(
        arguments="tags",
        section=Tags("<minimax:tool_call>\n", "\n</minimax:tool_call>"),
        open='<invoke name="',
        after_name='">',
        parameter=ParameterTags('\n<parameter name="', '">', "</parameter>"),
        close="\n</invoke>",
        separator="\n",
    ),
    "llama-3": CallFormat(
        arguments="object",
        other_openings=("<|python_tag|>",),
        arguments_key="parameters",
        separator="; ",
        parallel=False,
    ),
    "llama-4": CallFormat(
        arguments="python", section=Tags("[", "]"), other_openings=("<|python_start|>[",), separator=", "
    ),
}
BUILT_IN = {name: Format(calls=calls) for name, calls in _CALLS.items()} | {
    "llama-4": Format(calls=_CALLS["llama-4"], ignored=("<|python_end|>",)),
    "harmony": Format(
        calls=CallFormat(
            arguments="json",
            open="<|channel|>commentary to=functions.",
            other_openings=("<|channel|>analysis to=functions.", " to=functions."),
            after_name="{any: <|constrain|>json}<|message|>",
            other_after_names=tuple(
                f"{channel}{kind}<|message|>"
                for channel in ("", "<|channel|>commentary", "<|channel|>analysis")
                for kind in ("", " json", "<|constrain|>json", " <|constrain|>json")
            ),
            is_compact=True,
            parallel=False,
        ),
        reasoning=Tags("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        content=Tags("<|channel|>final{any}<|message|>", "<|end|><|start|>assistant"),
        preamble="<|channel|>commentary<|message|>",
        ignored=("<|start|>assistant", "<|end|>", "<|call|>"),
    ),
    "kimi-k3": Format(
        calls=CallFormat(
            arguments="tags",
            section=Tags("<|open|>tools<|sep|>", "<|close|>tools<|sep|>"),
            open='<|open|>call tool="',
            after_name='" index="{index}"<|sep|>',
            parameter=ParameterTags('<|open|>argument key="', '" type="{type}"<|sep|>', "<|close|>argument<|sep|>"),
            close="<|close|>call<|sep|>",
        ),
        reasoning=Tags("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
        content=Tags("<|open|>response<|sep|>", "<|close|>response<|sep|>"),
        ignored=("<|close|>message<|sep|>",),
    ),
}
PROMPTED = Format(calls=CallFormat(arguments="object", separator="\n"))
"""The format for a template without tools, where a system message asks the model to write its calls like this."""
KNOWN_BY_TAG = {"<|tool_call|>": "granite-3", "<|tool_call_start|>": "lfm2", "<tool_call>": "hermes"}
"""The format of a template that shows tools but never writes a call, by a tag in its prompt or among the
model's tokens.
"""
