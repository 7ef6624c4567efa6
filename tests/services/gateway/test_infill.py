"""/infill as llama-server answers it."""

import pytest

from draftmesh.shared.model_files import open_model
from tests.harness.dialects import Gateway
from tests.harness.gguf import tokenizer_metadata, write_gguf
from tests.harness.tool_models import steps_of, tool_folder

GAP = {"input_prefix": "def add(a, b):\n", "input_suffix": "\nprint(1)\n", "n_predict": 4}
FILES = [{"filename": f"u{n}.py", "text": f"VALUE_{n} = 1\n" * 40} for n in range(6)]


@pytest.fixture
async def gateway(start, smollm, tmp_path):
    (tmp_path / "model").mkdir()
    return await serving(start, tool_folder(smollm, tmp_path / "model", "thinking"))


async def serving(start, model):
    return Gateway(*await start(model=model, max_model_len=1024), open_model(str(model)).tokenizer(control_tokens=True))


async def test_several_samples_end_each_by_itself(gateway):
    texts = ["a\n    b\nc = 1\nd = 2", "e", "f\n    g\n    h"]
    gateway.worker.script = lambda job: steps_of(gateway.tokenizer, texts[job.sample_index], size=1)
    wanted = [(0, "a\n    b\n", "limit"), (1, "e", "eos"), (2, texts[2], "eos")]
    for name in "n_cmpl", "n":
        whole = await gateway.post("/infill", GAP | {name: 3, "n_indent": 4})
        assert [(each["index"], each["content"], each["stop_type"]) for each in whole] == wanted
    events = await gateway.post("/infill", GAP | {"n_cmpl": 3, "n_indent": 4, "stream": True})
    for index, text, _ in wanted:
        own = [event for event in events if event["index"] == index]
        assert "".join(event["content"] for event in own) == text
        assert [event["stop"] for event in own] == [False] * (len(own) - 1) + [True]
    assert len((await gateway.post("/v1/completions", {"prompt": "a", "n_cmpl": 3}))["choices"]) == 3


async def test_what_is_farthest_from_the_gap_gives_way(gateway):
    async def ask(**fields):
        reply = await gateway.post("/infill", GAP | fields)
        assert gateway.worker.requests[-1].max_tokens == 4
        return reply["truncated"], gateway.prompt

    gap = "<|fim_prefix|>def add(a, b):\n<|fim_suffix|>\nprint(1)\n<|fim_middle|>"
    last_three = "".join(file["text"] + "\n\n" for file in FILES[3:])
    assert await ask(input_extra=FILES[3:]) == (False, last_three + gap)
    assert await ask(input_extra=FILES) == (True, last_three + gap)
    # Typing leaves the start of the prompt as it was, so it stays cached.
    assert (await ask(input_extra=FILES, prompt="    return a"))[1].startswith(last_three)

    is_cut, prompt = await ask(input_extra=[{"text": "first\n" + "x = 1\n" * 100_000 + "last"}])
    assert (is_cut, "first" in prompt, prompt.endswith("last\n\n" + gap)) == (True, False, True)
    is_cut, prompt = await ask(input_prefix="a = 1\n" * 9999 + "near", input_suffix="by" + "\nb = 2" * 9999)
    assert (is_cut, "near<|fim_suffix|>by" in prompt, len(gateway.worker.requests[-1].prompt_ids)) == (True, True, 1020)
    assert prompt.count("a = 1") == pytest.approx(3 * prompt.count("b = 2"), abs=4)

    # OpenAI's route has no way to say that it cut the text.
    error = await gateway.refusal("/v1/completions", {"prompt": "a = 1\n" * 999, "suffix": "b"})
    assert error["code"] == "context_length_exceeded"


async def test_a_gguf_names_its_tokens_by_id(start, smollm, tmp_path):
    metadata = {"general.architecture": "llama"} | tokenizer_metadata(smollm)
    for token, (role, name) in enumerate({"pre": "prefix", "suf": "suffix", "mid": "middle"}.items(), 11):
        metadata["tokenizer.ggml.tokens"][token] = f"<[fim-{name}]>"
        metadata[f"tokenizer.ggml.fim_{role}_token_id"] = token
    write_gguf(tmp_path / "model.gguf", metadata)
    gateway = await serving(start, tmp_path / "model.gguf")
    prefix, suffix = (gateway.tokenizer.encode(GAP[name]).ids for name in ("input_prefix", "input_suffix"))
    await gateway.post("/infill", GAP)
    await gateway.post("/v1/completions", {"prompt": GAP["input_prefix"], "suffix": GAP["input_suffix"]})
    assert [request.prompt_ids for request in gateway.worker.requests] == [[11, *prefix, 12, *suffix, 13]] * 2
