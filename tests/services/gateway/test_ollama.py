"""Ollama's API, through the `ollama` package and LangChain, against a scripted thinking model."""

import json
import math

import ollama
import pydantic
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_ollama import ChatOllama, OllamaLLM

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api import sse
from draftmesh.services.gateway.api.body import parse_request
from draftmesh.services.gateway.api.ollama import go_template
from draftmesh.services.gateway.api.ollama.keep_alive import seconds_of
from draftmesh.services.gateway.api.ollama.messages import turns_of
from draftmesh.services.gateway.api.ollama.options import OllamaOptions
from draftmesh.services.gateway.api.ollama.requests import OllamaChatRequest, OllamaGenerateRequest
from draftmesh.services.gateway.api.state import MODELS
from draftmesh.services.gateway.generation.request import RawPrompts
from draftmesh.shared.model_files import open_model
from draftmesh.shared.model_files.preset import Preset
from draftmesh.shared.wire import Failure, Logprobs, ProcessorCall, Sampling
from tests.harness.gguf import convert
from tests.harness.scripted import MODEL
from tests.harness.tool_models import WEATHER, offered, steps_of, tool_folder

CALL = "<tool_call>\n<function=weather>\n<parameter=city>\n{}\n</parameter>\n</function>\n</tool_call>"
ANSWER = f"Ask the tool.\n</think>\n\nLooking.\n\n{CALL.format('Oslo')}\n{CALL.format('Paris')}"
QUESTION = {"role": "user", "content": "Weather?"}
CONTEXT = 1024


@pytest.fixture(scope="module")
def smollm(smollm, tiny_chat_model, tmp_path_factory):
    """Has the real model's weights, for the listings, and a vocabulary of bytes, with which a gateway starts fast."""
    folder = tool_folder(tiny_chat_model, tmp_path_factory.mktemp("tools"), "thinking")
    (folder / "config.json").write_bytes((smollm / "config.json").read_bytes())
    (folder / "model.safetensors").symlink_to(smollm / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def script(tokenizer):
    return steps_of(tokenizer, "Hm.", finish_reason="length")


class Served:
    def __init__(self, http, worker, tokenizer):
        self.http, self.worker, self.tokenizer = http, worker, tokenizer
        self.url = str(http.make_url(""))
        self.ollama = ollama.AsyncClient(self.url)
        self.says("Hm.\n</think>\n\nRain.")

    def says(self, text, **options):
        self.worker.script = steps_of(self.tokenizer, text, **options)

    @property
    def job(self):
        return self.worker.requests[-1]

    @property
    def prompt(self):
        return self.tokenizer.decode(self.job.prompt_ids, skip_special_tokens=False)

    async def post(self, route, **fields):
        return await self.http.post(f"/api/{route}", json={"model": MODEL} | fields)

    async def lines(self, route, **fields):
        response = await self.post(route, **fields)
        assert (response.status, response.content_type) == (200, "application/x-ndjson")
        return [json.loads(line) for line in (await response.text()).splitlines()]

    async def refusal(self, route, **fields):
        response = await self.post(route, **fields)
        assert response.status == 400
        return (await response.json())["error"]


@pytest.fixture
async def served(start, tokenizer):
    served = Served(*await start(max_model_len=CONTEXT), tokenizer)
    async with served.ollama:
        yield served


async def test_a_turn_with_thinking_and_calls_comes_back_as_the_model_wrote_it(served):
    served.says(ANSWER)
    reply = await served.ollama.chat(MODEL, [QUESTION], tools=offered(WEATHER), think=True)
    message, asked = reply.message, served.job.prompt_ids
    assert (message.thinking, message.content, reply.done_reason) == ("Ask the tool.", "Looking.", "stop")
    assert [call.function.arguments for call in message.tool_calls] == [{"city": "Oslo"}, {"city": "Paris"}]
    written = served.tokenizer.encode(ANSWER + "<|im_end|>").ids
    assert (reply.prompt_eval_count, reply.eval_count) == (len(asked), len(written))
    assert reply.load_duration + reply.prompt_eval_duration + reply.eval_duration == pytest.approx(
        reply.total_duration, abs=5
    )

    results = [{"role": "tool", "content": sky} for sky in ("Rain", "Sun")]
    stream = await served.ollama.chat(MODEL, [QUESTION, message, *results], tools=offered(WEATHER), stream=True)
    *parts, calls, last = [part async for part in stream]
    assert served.job.prompt_ids[: len(asked) + len(written)] == asked + written
    assert "".join(part.message.thinking or "" for part in parts) == message.thinking
    assert "".join(part.message.content for part in parts) == message.content
    assert (calls.message.tool_calls, calls.done) == (message.tool_calls, False)
    assert (last.done, last.message.content, last.eval_count) == (True, "", reply.eval_count)

    def weather(city: str, days: int | str | None = None):
        """The package makes a tool of a function, and spells a union of types in a way of its own."""

    assert (await served.ollama.chat(MODEL, [QUESTION], tools=[weather])).message.tool_calls == message.tool_calls

    served.says(ANSWER[:-40], finish_reason="length")
    cut = await served.ollama.chat(MODEL, [QUESTION], tools=offered(WEATHER))
    assert (cut.done_reason, cut.message.tool_calls) == ("length", message.tool_calls[:1])


async def test_langchain_calls_tools_streams_thinks_and_parses(served):
    class Sky(pydantic.BaseModel):
        clear: bool

    model = ChatOllama(model=MODEL, base_url=served.url, reasoning=True, temperature=0, seed=3, num_predict=99)
    chunks = [chunk async for chunk in model.astream("Weather?")]
    assert "".join(chunk.additional_kwargs.get("reasoning_content", "") for chunk in chunks) == "Hm."
    assert "".join(chunk.content for chunk in chunks) == "Rain."
    assert (served.job.sampling.temperature, served.job.seed, served.job.max_tokens) == (0, 3, 99)

    served.says(ANSWER)
    calling = model.bind_tools(offered(WEATHER))
    answer = await calling.ainvoke("Weather?")
    assert [(call["name"], call["args"]["city"]) for call in answer.tool_calls] == [
        ("weather", "Oslo"),
        ("weather", "Paris"),
    ]
    assert answer.usage_metadata["input_tokens"] == len(served.job.prompt_ids)
    results = [ToolMessage("Sleet", tool_call_id=call["id"]) for call in answer.tool_calls]
    await calling.ainvoke([HumanMessage("Weather?"), answer, *results])
    assert (served.prompt.count("<function=weather>"), served.prompt.count("Sleet")) == (2, 2)

    served.says('Hm.\n</think>\n\n{"clear": true}')
    assert await model.with_structured_output(Sky).ainvoke("Sky?") == Sky(clear=True)
    assert '"clear"' in served.job.grammar.source

    served.says("Fog.")
    assert await OllamaLLM(model=MODEL, base_url=served.url, reasoning=False).ainvoke("Sky?") == "Fog."
    assert served.prompt.endswith("<think>\n\n</think>\n\n")


async def test_lines_have_the_fields_that_ollama_sends(served):
    """The fields are those of Ollama 0.24.0's answers to the same requests."""
    served.says("a\u2028b", size=99, finish_reason="length")
    [step] = served.worker.script
    step.logprobs = [Logprobs(-1.5, [token], [-1.5]) for token in step.tokens]
    counts = {"prompt_eval_count", "eval_count", "done_reason"}
    counts |= {f"{part}_duration" for part in ("total", "load", "prompt_eval", "eval")}
    name = f"{MODEL.upper()}:latest"
    first, last = await served.lines(
        "chat", model=name, messages=[QUESTION], think=False, logprobs=True, top_logprobs=1
    )
    scored = {"token": "a", "logprob": -1.5, "bytes": [97]}
    assert first.pop("logprobs")[0] == scored | {"top_logprobs": [scored]}
    assert first.pop("created_at").endswith("Z")
    assert first == {"model": name, "message": {"role": "assistant", "content": "a\u2028b"}, "done": False}
    assert last.keys() == {"model", "created_at", "message", "done"} | counts
    assert last["done_reason"] == "length"
    *_, last = await served.lines("generate", prompt="Hi")
    assert last.keys() == {"model", "created_at", "response", "done", "context"} | counts


async def test_generate_in_each_of_its_modes(served):
    first = await served.ollama.generate(MODEL, "Sky?", system="Be brief.")
    assert (first.thinking, first.response) == ("Hm.", "Rain.")
    assert served.prompt.startswith("<|im_start|>system\nBe brief.<|im_end|><|im_start|>user\nSky?<|im_end|>")
    asked = served.prompt
    second = await served.ollama.generate(MODEL, "Sure?", context=first.context)
    assert served.prompt.startswith(f"{asked}Hm.\n</think>\n\nRain.<|im_end|><|im_start|>user\nSure?")
    assert second.thinking == "Hm."
    assert "outside the vocabulary" in await served.refusal("generate", prompt="a", context=[10**6])

    raw = await served.ollama.generate(MODEL, "<|im_start|>x", raw=True, options={"num_predict": 4096})
    assert (served.job.prompt_ids[0], served.job.max_tokens, raw.context) == (1, CONTEXT - 2, None)
    for is_raw in False, True:
        await served.ollama.generate(MODEL, "def f(", "):", raw=is_raw)
        assert served.prompt == "<|fim_prefix|>def f(<|fim_suffix|>):<|fim_middle|>"
    await served.ollama.generate(MODEL, "Paris", system="S", template="[{{ .System }}] {{ .Prompt }} is")
    assert served.prompt == "[S] Paris is"

    await served.ollama.chat(MODEL, [QUESTION, {"role": "assistant", "content": "It is"}], format="json")
    assert served.prompt.endswith("It is")
    assert served.job.grammar


async def test_num_ctx_cuts_history_and_says_so_but_never_below_what_was_asked(served):
    turns = [{"role": role, "content": f"turn {i} " + "word " * 6} for i in range(9) for role in ("user", "assistant")]
    messages = [{"role": "system", "content": "Be brief."}, *turns[:4], QUESTION]

    async def last_line(messages, num_ctx, **fields):
        return (await served.lines("chat", messages=messages, options={"num_ctx": num_ctx}, **fields))[-1]

    whole = await last_line(messages, 8192.0)
    assert "truncated" not in whole
    assert "truncated" not in await last_line(messages, whole["prompt_eval_count"])
    cut = await last_line(messages, 200)
    assert (cut["truncated"], cut["prompt_eval_count"] <= 200) == (True, True)
    assert [text in served.prompt for text in ("Be brief.", "turn 0", "turn 1", "Weather?")] == [1, 0, 1, 1]
    assert served.job.max_tokens == CONTEXT - cut["prompt_eval_count"]
    cut = await last_line(messages, 200, shift=False)
    assert served.job.max_tokens == 200 - cut["prompt_eval_count"] >= 25
    assert "is 200 tokens" in await served.refusal("chat", messages=messages, options={"num_ctx": 200}, truncate=False)

    too_long = [*turns, *turns, QUESTION]
    assert (await last_line(too_long, None, truncate=True))["truncated"]
    for fields in {}, {"truncate": True, "options": {"num_ctx": 8192}}:
        assert f"is {CONTEXT} tokens" in await served.refusal("chat", messages=too_long, **fields)


async def test_the_operator_may_ask_for_truncation_in_a_clients_place(start, tokenizer):
    served = Served(*await start(max_model_len=CONTEXT, ollama_truncate=True), tokenizer)
    too_long = [*[QUESTION, {"role": "assistant", "content": "Rain. " * 20}] * 9, QUESTION]
    async with served.ollama:
        assert (await served.lines("chat", messages=too_long))[-1]["truncated"]
        assert f"is {CONTEXT} tokens" in await served.refusal("chat", messages=too_long, truncate=False)


async def test_errors_before_and_in_a_stream_and_keep_alives(served, monkeypatch):
    with pytest.raises(ollama.ResponseError, match="not served here") as refusal:
        await served.ollama.chat("other", [QUESTION])
    assert refusal.value.status_code == 404
    assert "`format` must be" in await served.refusal("chat", messages=[QUESTION], format="xml")
    assert "an image" in await served.refusal("chat", messages=[QUESTION | {"images": ["AAAA"]}])
    await served.lines("chat", messages=[QUESTION | {"images": ["AAAA"]}, {"role": "assistant"}, QUESTION])
    assert "An image was left out" in served.prompt

    served.worker.refusal = DraftmeshError("No such corpus.")
    assert await served.refusal("generate", prompt="Hi") == "No such corpus."
    served.worker.refusal = None

    monkeypatch.setattr(sse, "KEEP_ALIVE_S", 0.01)
    served.worker.proceed.clear()
    served.worker.script = [served.worker.script[0], Failure("The grammar is stuck.", 400)]
    stream = await served.ollama.chat(MODEL, [QUESTION], stream=True)
    ping = await anext(stream)
    assert (ping.model, ping.message.content, ping.done) == (MODEL, "", False)
    served.worker.proceed.set()
    with pytest.raises(ollama.ResponseError, match="The grammar is stuck"):
        [part async for part in stream]


async def test_a_body_needs_no_content_type_unless_a_foreign_page_could_have_sent_it(served):
    async def status(path="/api/generate", **headers):
        body = json.dumps({"model": MODEL, "prompt": "Hi"})
        headers = {"Content-Type": "application/x-www-form-urlencoded"} | headers
        return (await served.http.post(path, data=body, headers=headers)).status

    assert (await status(), await status(Origin="http://localhost:3000")) == (200, 200)
    asked = len(served.worker.requests)
    assert (await status(Origin="https://site.example"), await status(Origin="null")) == (403, 403)
    assert (await status(Origin="file://"), await status(**{"Sec-Fetch-Site": "cross-site"})) == (400, 400)
    assert (await status("/v1/completions"), len(served.worker.requests)) == (400, asked)


async def test_listings_have_what_each_client_reads(served, smollm):
    [listed] = (await (await served.http.get("/api/tags")).json())["models"]
    assert (listed["name"], listed["model"]) == (f"{MODEL}:latest",) * 2
    assert (listed["size"], len(listed["digest"])) == ((smollm / "model.safetensors").stat().st_size, 64)
    assert listed["details"] == {
        "parent_model": "",
        "format": "safetensors",
        "family": "llama",
        "families": ["llama"],
        "parameter_size": "134.52M",
        "quantization_level": "BF16",
    }
    [loaded] = (await served.ollama.ps()).models
    assert (loaded.digest, loaded.context_length, loaded.expires_at.year > 2200) == (listed["digest"], CONTEXT, True)

    response = await served.http.post("/api/show", json={"name": listed["name"]})
    shown = await response.json()
    assert str(smollm.parent) not in await response.text()
    assert shown["capabilities"] == ["completion", "tools", "insert", "thinking"]
    assert shown["model_info"][f"{shown['model_info']['general.architecture']}.context_length"] == CONTEXT
    assert shown["parameters"].split()[:2] == ["num_ctx", str(CONTEXT)]
    assert ".Suffix" in shown["template"]
    assert (await served.ollama.show(MODEL)).modelinfo["general.parameter_count"] == 134_515_008

    version = (await (await served.http.get("/api/version")).json())["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)
    assert (await served.http.head("/")).status == 200
    # Copilot chats on OpenAI's route, with the name from Ollama's list.
    assert (await served.http.post("/v1/chat/completions", json={"model": listed["model"], "messages": [QUESTION]})).ok
    with pytest.raises(ollama.ResponseError, match="draftmesh pull"):
        await served.ollama.pull("qwen3")
    with pytest.raises(ollama.ResponseError, match="draftmesh rm"):
        await served.ollama.delete(MODEL)


async def test_a_base_model_in_a_gguf_continues_the_prompt_and_cannot_think(start, tiny_chat_model, tmp_path):
    path = convert(tiny_chat_model, tmp_path / "base.gguf", changes={"tokenizer.chat_template": ""})
    tokenizer = open_model(str(path)).tokenizer(control_tokens=True)
    served = Served(*await start(model=path), tokenizer)
    served.says("b")
    async with served.ollama:
        shown = await served.ollama.show(MODEL)
        assert (shown.capabilities, shown.template) == (["completion"], "")
        assert (shown.details.format, shown.details.quantization_level) == ("gguf", "F32")
        first = await served.ollama.generate(MODEL, "a")
        await served.ollama.generate(MODEL, "c", context=first.context)
    assert (first.response, served.prompt) == ("b", "ab<|im_end|>c")
    assert "no chat template" in await served.refusal("generate", prompt="a", system="S")
    assert "does not support thinking" in await served.refusal("chat", messages=[QUESTION], think="high")


async def test_only_the_operators_keep_alive_counts(start, tmp_path, monkeypatch):
    keys = {"operator": "o" * 32, "tenant": "t" * 32}
    (tmp_path / "keys").write_text(f"acme {keys['tenant']}\n")
    http, _ = await start(api_keys_file=str(tmp_path / "keys"), admin_key=keys["operator"])
    models, told = http.app[MODELS], []
    using = models.using

    async def unload(model):
        told.append("unload")

    monkeypatch.setattr(models, "using", lambda model, seconds=None: told.append(seconds) or using(model, seconds))
    monkeypatch.setattr(models, "unload", unload)
    for who, reasons, expected in [
        ("operator", ["length", "load", "unload"], [-1, 600, "unload"]),
        ("tenant", ["length", "load", "stop"], [None, None]),
    ]:
        told.clear()
        async with ollama.AsyncClient(str(http.make_url("")), headers={"Authorization": f"Bearer {keys[who]}"}) as own:
            answers = [
                await own.chat(MODEL, [QUESTION], keep_alive="-1s"),
                await own.chat(MODEL, keep_alive="10m"),
                await own.generate(MODEL, keep_alive=0),
            ]
        assert ([answer.done_reason for answer in answers], told) == (reasons, expected)
    refused = await http.get("/api/tags")
    assert (refused.status, type((await refused.json())["error"])) == (401, str)


def parsed(kind=OllamaChatRequest, **fields):
    return parse_request(json.dumps(fields).encode(), kind)


def applied(defaults=None, **options):
    body = parsed(options=options)
    return body.options.applied_to(body.generation(RawPrompts(["a"]), ""), defaults or {})


def test_every_option_of_the_package_is_known():
    assert ollama.Options.model_fields.keys() <= set(OllamaOptions.__struct_fields__)


def test_options_reach_the_generation():
    generation = applied(top_k=-1.0, min_p=0.1, seed=2**60 + 1, stop=["a", ""], num_predict=7.0, draft_num_predict=0)
    assert Sampling(**generation.sampling) == Sampling(temperature=0.8, top_k=0, top_p=0.9, min_p=0.1)
    assert (generation.seed, generation.stops, generation.max_tokens) == (2**60 + 1, ["a"], 7)
    assert not generation.speculation
    assert "temperature" not in applied({"temperature": 0.6}).sampling
    assert [applied(num_predict=limit).max_tokens for limit in (0, -1, -2)] == [None] * 3


def test_options_that_change_nothing_are_accepted():
    neutral = {"typical_p": 1, "tfs_z": 1, "mirostat": 0, "mirostat_tau": 5, "seed": -1, "top_k": None}
    generation = applied(**neutral, num_keep=24, num_thread=8, use_mmap=False, repeat_penalty=1, repeat_last_n=33)
    assert Sampling(**generation.sampling) == Sampling(**applied().sampling)
    assert (generation.seed, generation.speculation) == (None, True)


@pytest.mark.parametrize(
    ("options", "everywhere", "recent"),
    [
        ({}, 1.05, None),
        ({"repeat_penalty": 1.1}, 1, {"repetition": 1.1, "last_n": 64}),
        ({"repeat_last_n": 8}, 1, {"repetition": 1.05, "last_n": 8}),
        ({"repeat_penalty": 1.1, "presence_penalty": 1, "repeat_last_n": 0}, 1, None),
        ({"repeat_penalty": 1.1, "repeat_last_n": -1}, 1.1, None),
        ({"frequency_penalty": 0.5, "repeat_last_n": -1}, 1.05, {"frequency": 0.5, "last_n": None}),
    ],
)
def test_penalties_see_a_window(options, everywhere, recent):
    defaults = {"repetition_penalty": 1.05}
    sampling = Sampling(**defaults | applied(defaults, **options).sampling)
    assert (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty) == (everywhere, 0, 0)
    assert sampling.logits_processors == ([ProcessorCall("recent_penalties", recent)] if recent else [])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"options": {"typical_p": 0.7}}, "options.typical_p"),
        ({"options": {"mirostat": 2}}, "options.mirostat"),
        ({"options": {"dry_multiplier": 1}}, "dry_multiplier"),
        ({"options": {"top_k": 1.5}}, "options.top_k"),
        ({"num_predict": 5}, "options.num_predict"),
        ({"num_ctx": 5}, "options.num_ctx"),
        ({"stop": ["a"]}, "options.stop"),
        ({"shift": True}, "shift"),
        ({"images": ["AAAA"]}, "images"),
        ({"tools": offered(WEATHER)}, "/api/chat"),
        ({"raw": True, "system": "S"}, "`system` cannot go with `raw`"),
        ({"suffix": "b", "think": True}, "`think` cannot go with `suffix`"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, named):
    with pytest.raises(DraftmeshError, match=named):
        parsed(OllamaGenerateRequest, prompt="a", **fields)


def test_results_find_their_calls_by_id_then_name_then_order():
    calls = [{"function": {"name": name, "arguments": {}}} for name in "abb"]
    calls.append({"id": "x", "function": {"name": "b", "arguments": '{"n": 1}'}})
    results = [{"tool_call_id": "x"}, {"tool_name": "b"}, {}, {"tool_call_id": "lost"}, {"tool_name": "c"}]
    messages = [{"role": "thinking", "content": "Hm."}, {"role": "Assistant", "tool_calls": calls}]
    body = parsed(messages=messages + [{"role": "tool"} | result for result in results])
    answer, *answers = (turn.message for turn in turns_of(body.messages))
    ids = [call.id for call in answer.tool_calls]
    assert [(each.tool_call_id, each.name) for each in answers] == [
        *((ids[3], "b"), (ids[1], "b"), (ids[0], "a"), (ids[2], "b")),
        (None, "c"),
    ]
    assert (answer.reasoning_content, answer.tool_calls[3].function.arguments) == ("Hm.", '{"n": 1}')


def test_a_tool_without_parameters_as_the_go_client_sends_it():
    [tool] = parsed(tools=offered({"name": "clock", "parameters": {"type": "", "properties": None}})).tools
    assert tool.as_tool().function.schema["properties"] == {}


def test_no_limit_and_any_seed_win_over_a_modelfile():
    preset, open_ended = Preset(max_tokens=5, seed=7), applied()
    assert parsed().options.overriding(preset, open_ended) == open_ended
    generation = parsed(options={"num_predict": -1, "seed": -1}).options.overriding(preset, open_ended)
    assert (generation.max_tokens > 10**6, generation.seed in (None, 7)) == (True, False)


def test_keep_alive_takes_seconds_and_go_durations():
    given = [None, 0, "0", 1.5, "1h2m3.5s", "300ms", "5m0s", -3, "-1.0s", "-1", 1e308, "2562047h47m16.854775807s"]
    assert list(map(seconds_of, given)) == [None, 0, 0, 1.5, 3723.5, 0.3, 300, -1, -1, -1, -1, -1]
    assert seconds_of(math.inf) == -1
    for bad in "", "1d", "m", "5 m", "nan":
        with pytest.raises(DraftmeshError, match="`keep_alive` must be"):
            seconds_of(bad)


def test_a_template_may_place_texts_and_nothing_else():
    texts = {".System": "S", ".Prompt": "Paris", ".Suffix": ""}
    # Ollama 0.24.0 makes the same prompt of this template.
    template = "{{ if .System }}[{{ .System }}] {{ end -}} \n {{ .Prompt }} is{{ .Response }} tail"
    assert go_template.render(template, texts) == "[S] Paris is"
    nested = "{{if .Suffix}}a{{if .Prompt}}b{{else}}c{{end}}{{.Response}}{{else}}d \n{{- end}}e"
    assert go_template.render(nested, texts) == "de"
    for bad in "{{ range .Messages }}{{ end }}", "{{ if .Prompt }}", "{{ end }}", "{{ .Prompt", "{{}}":
        with pytest.raises(DraftmeshError, match="`template` has"):
            go_template.render(bad, texts)
    with pytest.raises(DraftmeshError, match="more than"):
        go_template.render("{{.Prompt}}" * 5000, {".Prompt": "a" * (1 << 20)})
