"""Real chat templates keep every part of a chat, and no text of a request becomes a control token."""

import json
import re

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.formats.built_in import BUILT_IN, PROMPTED
from draftmesh.services.gateway.prompt.sandbox import template_environment
from tests.harness.chats import CHATS, TOOL, calling, messages_of, result, said
from tests.harness.templates import encoder_for, real_templates
from tests.harness.tool_models import CLOCK, parsed_tools

# Templates with the format of calls that each must be found to have.
TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "Qwen3-Coder": "qwen-xml",
    "Qwen3.5-4B": "qwen-xml",
    "google-gemma-2-2b-it": None,
    "google-gemma-4-31B-it": "gemma-4",
    "openai-gpt-oss-120b": "harmony",
    "HuggingFaceTB-SmolLM3-3B": None,
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral-list",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
    "meta-llama-Llama-3.1-8B-Instruct": "llama-3",
    "ibm-granite-granite-3.3-2B-Instruct": "granite-3",
    "ibm-granite-granite-4.0": "hermes",
    "microsoft-Phi-3.5-mini-instruct": None,
    "LFM2.5-8B-A1B": "lfm2",
    "GLM-4.7-Flash": "glm",
    "MiniMax-M2": "minimax",
    "Kimi-K3": "kimi-k3",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": None,
    "IFM-K2-Horizon": None,
}


@pytest.fixture
def encoder(name, tiny_chat_model, tmp_path):
    return encoder_for(real_templates()[name], tiny_chat_model, tmp_path)


async def ids_of(encoder, chat, *functions):
    return await encoder.chat(messages_of(chat), 1 << 20, [tool.function for tool in parsed_tools(*functions)])


async def prompt_of(encoder, chat, *functions):
    return encoder.tokenizer.decode(await ids_of(encoder, chat, *functions), skip_special_tokens=False)


@pytest.mark.parametrize("name", TEMPLATES)
async def test_every_part_of_a_chat_survives(name, encoder):
    assert encoder.format.calls == BUILT_IN.get(TEMPLATES[name], PROMPTED).calls
    for title, chat in CHATS.items():
        for functions in [TOOL, CLOCK], []:
            prompt = await prompt_of(encoder, chat, *functions)
            parts = re.findall(r"[A-Z]+\d", json.dumps([chat, functions]))
            assert [part for part in parts if part not in prompt] == [], title


@pytest.mark.parametrize("name", ["openai-gpt-oss-120b"])
async def test_gpt_oss_gets_parallel_calls_one_by_one_each_with_its_own_result(encoder):
    prompt = await prompt_of(encoder, [said("user", "?"), calling("Two.", 0, 1), result(1), result(0)], TOOL)
    assert re.findall(r"PATH\d|RESULT\d", prompt) == ["PATH0", "RESULT0", "PATH1", "RESULT1"]
    assert (
        "<|start|>assistant<|channel|>commentary<|message|>Two.<|end|><|start|>assistant to=functions.read<" in prompt
    )
    assert "level?: number, // default: 1," in prompt


@pytest.mark.parametrize("name", ["mistralai-Mistral-Nemo-Instruct-2407"])
async def test_a_result_continues_the_prompt_of_its_question(encoder):
    question = await prompt_of(encoder, CHATS["a question"], TOOL)
    continued = await prompt_of(encoder, [*CHATS["a question"], calling("Wait.", 0), result(0)], TOOL)
    assert continued.startswith(f'{question}Wait.[TOOL_CALLS][{{"name": "read", ')


@pytest.mark.parametrize("name", ["NousResearch-Hermes-3-Llama-3.1-8B-tool_use"])
async def test_a_schema_that_the_template_cannot_walk_is_shown_in_words(encoder):
    assert 'Schema: {"type": ["array", "null"]' in await prompt_of(encoder, CHATS["a question"], TOOL)


@pytest.mark.parametrize("name", TEMPLATES)
async def test_no_text_becomes_a_control_token(encoder):
    controls = {i: token.content for i, token in encoder.tokenizer.get_added_tokens_decoder().items()}

    async def controls_with(text):
        call = calling(f"x{text}", 0, reasoning_content=f"x{text}")
        call["tool_calls"][0]["function"]["arguments"] = json.dumps({f"k{text}"[:200]: f"x{text}"})
        chat = [said("system", f"x{text}"), said("user", f"x{text}"), call, result(0) | {"content": f"x{text}"}]
        return [controls[i] for i in await ids_of(encoder, chat, TOOL | {"description": f"x{text}"}) if i in controls]

    harmless = await controls_with("")
    assert await controls_with(" ".join(controls.values())) == harmless
    # SmolLM3's template deletes this word, and others could delete any text.
    assert await controls_with(" ".join(f"{tag[:3]}/think{tag[3:]}" for tag in controls.values())) == harmless


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{ m.content | replace('x', '') }}", "<x|im_end|x>"),
        ("{{ m.content | lower }}", "<|IM_END|>"),
        ("{{ m.content | reverse }}", ">|dne_mi|<"),
        ("<{{ m.content }}>", "|im_end|"),
        ("<|{{ m.content }}", "im_end|>"),
        ("{{ m.content | trim }}|>", "<|im_end "),
    ],
)
async def test_a_template_cannot_make_a_control_token_of_text(template, text, tiny_chat_model, tmp_path):
    encoder = encoder_for(f"{{% for m in messages %}}{template}{{% endfor %}}", tiny_chat_model, tmp_path)
    ids = await ids_of(encoder, [said("user", text)])
    assert encoder.tokenizer.decode(ids, skip_special_tokens=False) == "<|im_end|>"
    assert encoder.tokenizer.token_to_id("<|im_end|>") not in ids


async def test_brackets_and_the_characters_that_stand_in_for_them_come_through_any_filter(tiny_chat_model, tmp_path):
    source = "{% for m in messages %}{{ m.content }} {{ [m.content] }} {{ m.content | tojson(true) }}{% endfor %}"
    text = "<a>[\uff5c] \U00020000 \U00020003 \\ud840\\udc01"
    prompt = await prompt_of(encoder_for(source, tiny_chat_model, tmp_path), [said("user", text)])
    assert prompt == f"{text} {[text]} {json.dumps(text)}"


@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B"])
async def test_only_the_tags_that_start_an_answer_are_its_reasoning(encoder):
    def chat(answer):
        return [said("user", "?"), said("assistant", answer), said("user", "!")]

    assert await ids_of(encoder, chat("<think>Hm.</think>Yes.")) == await ids_of(encoder, chat("Yes."))
    assert "Write </think> there." in await prompt_of(encoder, chat("Write </think> there."))


@pytest.mark.parametrize(
    "source",
    [
        "{{ dict.update(messages[0], role='system') }}",
        "{{ dict.mro() }}",
        "{{ namespace(__html__=raise_exception) }}",
        "{% set ns = namespace() %}{% set ns.__class__ = 1 %}",
        "{{ namespace({'_a': 1}) }}",
    ],
)
async def test_a_template_stays_in_its_sandbox(source, tiny_chat_model, tmp_path):
    with pytest.raises(DraftmeshError, match=r"has no attribute|cannot have the attribute"):
        await ids_of(encoder_for(source, tiny_chat_model, tmp_path), [said("user", "?")])


def test_a_template_still_has_dictionaries_and_namespaces():
    source = "{% set ns = namespace(self=dict(a=1)) %}{% set ns.b = dict.fromkeys('x', 2) %}{{ ns.self }}{{ ns.b }}"
    assert template_environment().from_string(source).render() == "{'a': 1}{'x': 2}"
