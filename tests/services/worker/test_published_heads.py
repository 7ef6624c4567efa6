"""EAGLE-3 heads and Gemma 4's assistant as `--draft-model`, against their trainers' code and through the engine."""

import json
import random
import shutil
from asyncio import to_thread
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from draftmesh.cython_ext.cpu.program import instruction_sets
from draftmesh.cython_ext.draft.source_names import SOURCES
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.draft.draft_model import open_draft_model
from draftmesh.services.worker.draft.tree import Tree
from draftmesh.services.worker.engine.engine import load_engine
from draftmesh.services.worker.runners.select import open_servable_model
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.weights.base import Weight, storage_dtype
from draftmesh.shared.model_files import open_model
from draftmesh.shared.model_files.gguf_files import GgufFiles
from draftmesh.shared.wire import GenerateRequest, Sampling
from tests.harness.families import family_model
from tests.harness.gguf import write_gguf
from tests.harness.hub import serve_hub
from tests.harness.models import output_of, random_tokens, run_engine
from tests.harness.processes import run_command

HEADS = Path(__file__).with_name("converted") / "heads"
LLAMA, GEMMA = HEADS / "llama.gguf", HEADS / "gemma4.gguf"
TOKENS = random_tokens(random.Random(0), 42)
DRAFT_MODEL = SOURCES.index("draft_model")
SAMPLINGS = [Sampling(temperature=0), Sampling(temperature=1), Sampling(temperature=1.5, top_k=5, top_p=0.8)]


@pytest.fixture(autouse=True)
def without_tokenizers(monkeypatch):
    """The converted models have no tokenizer, from which the engine would read their end tokens."""
    monkeypatch.setattr(GgufFiles, "end_token_ids", frozenset())
    storage_dtype("BF16")


@pytest.fixture
def unrounded(monkeypatch):
    monkeypatch.setattr("draftmesh.services.worker.runners.cpu.published_heads._ROUNDED_TO", None)


def engine_for(served, head, **settings):
    settings = {"fixed_draft": True, "draft_tokens": 8, "kv_cache_gb": 0.01, "threads": 1} | settings
    return load_engine(open_model(str(served)), EngineSettings(draft_model=head and str(head), **settings))


def requests(count, prompt, max_tokens, shared=0, sampling=None):
    rng = random.Random(0)
    prefix = random_tokens(rng, shared)
    return [
        GenerateRequest(
            prompt_ids=prefix + random_tokens(rng, rng.randint(prompt // 2, prompt)),
            max_tokens=max_tokens,
            seed=seed,
            ignore_eos=True,
            sampling=sampling or SAMPLINGS[seed % 3],
        )
        for seed in range(count)
    ]


def head_of(engine):
    return next(proposer for proposer in engine.speculator.proposers if proposer.source == DRAFT_MODEL)


def by_token(logits, vocabulary=128):
    dense = np.full(vocabulary, -np.inf, np.float32)
    dense[np.arange(len(logits.values)) if logits.ids is None else logits.ids] = logits.values
    return dense


def chain_logits(engine, text, path, vocabulary=128):
    """Prefills `text` from an empty cache. Returns the head's logits at its end, and then after each of `path`."""
    engine.flush()
    engine.speculator.draft = lambda sequences, *_: [Tree() for _ in sequences]
    forced = Sampling(temperature=0, logit_bias={text[-1]: 100})
    request = GenerateRequest(prompt_ids=text[:-1], max_tokens=2, sampling=forced, ignore_eos=True)
    engine.add(sequence := engine.admit(request, lambda _: None))
    while not sequence.output_length:
        engine.step()
    head = head_of(engine)
    nodes = [tuple(path[:depth]) for depth in range(len(path) + 1)]
    logits = [by_token(head.logits({sequence: [node]})[0], vocabulary) for node in nodes]
    engine.end(sequence)
    return np.array(logits)


def watched(engine):
    """Returns a list to which each guess of the engine's head adds its (text, path, logits)."""
    head, seen = head_of(engine), []
    logits = head.logits

    def recording(asked):
        rows = logits(asked)
        nodes = [(list(sequence.tokens), path) for sequence, paths in asked.items() for path in paths]
        seen.extend((*node, by_token(row)) for node, row in zip(nodes, rows, strict=True))
        return rows

    head.logits = recording
    return seen


def changed(source, folder, tensors=None, **fields):
    """Copies a head's folder with other fields in config.json, and other tensors. A tensor of None is left out."""
    folder = shutil.copytree(source, folder / "head")
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | fields))
    tensors = load_file(source / "model.safetensors") | (tensors or {})
    save_file({name: each for name, each in tensors.items() if each is not None}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("served", "head", "reference"),
    [
        (LLAMA, "authors", "authors"),
        (LLAMA, "specforge", "specforge"),
        (LLAMA, "speculators", "speculators"),
        (LLAMA, "eagle3-authors.gguf", "authors"),
        (LLAMA, "eagle3-speculators.gguf", "speculators-llama"),
        (GEMMA, "assistant", "assistant-centroids"),
        (GEMMA, "mtp-assistant.gguf", "assistant"),
        (GEMMA, "mtp-assistant-centroids.gguf", "assistant-centroids"),
    ],
    ids=lambda value: Path(value).name,
)
def test_a_head_agrees_with_the_code_that_saved_it(request, served, head, reference):
    expected = load_file(HEADS / "logits.safetensors")[reference]
    rounded = chain_logits(engine_for(served, HEADS / head), TOKENS[:40], TOKENS[40:])
    both = np.isfinite(rounded) & np.isfinite(expected)
    assert 0 < np.median(np.abs(rounded[both] - expected[both])) < 0.25 * expected[both].std()
    request.getfixturevalue("unrounded")
    for instruction_set in instruction_sets():
        engine = engine_for(served, HEADS / head, instruction_set=instruction_set)
        np.testing.assert_allclose(chain_logits(engine, TOKENS[:40], TOKENS[40:]), expected, atol=3e-4)


def test_a_head_without_an_output_matrix_takes_that_of_the_served_model(tmp_path):
    import gguf

    [stored] = [each for each in gguf.GGUFReader(LLAMA).tensors if each.name == "token_embd.weight"]
    matrix = gguf.dequantize(stored.data, stored.tensor_type)
    without, own = (
        chain_logits(
            engine_for(LLAMA, changed(HEADS / "speculators", tmp_path / name, {"lm_head.weight": weight})), TOKENS, [3]
        )
        for name, weight in [("without", None), ("own", matrix)]
    )
    assert np.array_equal(without, own)


def saved_assistant(served_config, folder, **fields):
    import torch
    import transformers

    torch.manual_seed(1)
    own = {
        "num_hidden_layers": 2,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "per_layer_config": {"1": {"head_dim": 32}},
        "hidden_size": 64,
        "use_double_wide_mlp": False,
    }
    if served_config.model_type == "gemma4_text":
        own |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = transformers.AutoConfig.for_model(
        served_config.model_type.replace("_text", "_assistant"),
        text_config=served_config.to_dict() | own,
        backbone_hidden_size=served_config.hidden_size,
        **fields,
    )
    assistant = transformers.AutoModelForCausalLM.from_config(config).float().eval()
    for tensor in assistant.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(0.15 * torch.randn_like(tensor) + (tensor.ndim == 1))
        else:
            tensor.copy_(torch.randperm(len(tensor)))
    assistant.save_pretrained(folder)
    return assistant


@pytest.mark.parametrize("family", ["gemma4_text-small", "gemma4_unified_text"])
def test_an_assistant_guesses_what_transformers_guesses_while_it_generates(unrounded, tiny_model, tmp_path, family):
    """The text is shorter than the window, at whose far end transformers sees a few more keys."""
    import torch
    import transformers

    folder = family_model(tiny_model, family, hidden_size=96, vocab_size=128, vocab_size_per_layer_input=128)
    served = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    clusters = {"use_ordered_embeddings": True, "num_centroids": 16, "centroid_intermediate_top_k": 3}
    assistant, calls = saved_assistant(served.config, tmp_path, **clusters), []
    assistant.register_forward_hook(lambda _, inputs, output: calls.append(output.logits[0, 0].numpy()))
    assistant.generation_config.num_assistant_tokens = 3
    output = served.generate(torch.tensor([TOKENS[:12]]), assistant_model=assistant, max_new_tokens=6, do_sample=False)
    expected = np.array([np.where(each == each.min(), -np.inf, each) for each in calls[:3]])
    found = chain_logits(engine_for(folder, tmp_path), output[0, :13].tolist(), expected[:2].argmax(1).tolist())
    np.testing.assert_allclose(found, expected, atol=3e-4)
    assert np.isfinite(found).sum(1).tolist() == [3 * 8] * 3


@pytest.mark.parametrize(("served", "head"), [(LLAMA, "specforge"), (GEMMA, "assistant")], ids=["eagle3", "assistant"])
def test_a_guess_in_a_tree_depends_on_the_text_and_its_path_alone(served, head):
    """Accepted nodes have to be moved in the cache, sliding pages are freed, and levels of a tree share a pass."""
    engine, fresh = (engine_for(served, HEADS / head, max_batch_tokens=64, draft_tokens=16) for _ in range(2))
    seen, sampling = watched(engine), Sampling(temperature=1.5)
    results = run_engine(engine, requests(3, 40, 50, sampling=sampling))
    assert sum(map(len, results)) < 0.8 * 150
    assert {len(path) for _, path, _ in seen} >= {0, 1, 2}
    assert len({(len(text), text[0], len(path)) for text, path, _ in seen}) < len(seen)
    for text, path, logits in random.Random(0).sample(seen, 120):
        assert np.array_equal(logits, chain_logits(fresh, text, path)[-1])


@pytest.mark.parametrize(
    ("served", "head", "cache_gb"),
    [(LLAMA, "authors", 0.01), (LLAMA, "authors", 3e-4), (GEMMA, "assistant", 0.01), (GEMMA, "assistant", 1.5e-4)],
    ids=["eagle3", "eagle3-preempted", "assistant", "assistant-preempted"],
)
def test_a_head_changes_no_output(served, head, cache_gb):
    settings = {"kv_cache_gb": cache_gb, "max_batch_tokens": 48}
    engine, batch = engine_for(served, HEADS / head, **settings), requests(6, 30, 60, shared=70)
    expected = list(map(output_of, run_engine(engine_for(served, None, draft_tokens=0), batch)))
    for _ in range(2):
        results = run_engine(engine, batch)
        assert list(map(output_of, results)) == expected
        assert any(DRAFT_MODEL in frame.drafted for frames in results for frame in frames)
    assert any(frames[0].cached_tokens for frames in results)
    assert (engine.scheduler.preemptions > 0) == (cache_gb < 0.01)


@pytest.mark.parametrize(("served", "head"), [(LLAMA, "authors"), (GEMMA, "assistant")], ids=["eagle3", "assistant"])
def test_a_head_follows_a_text_to_the_end_of_the_context_with_measured_costs(served, head):
    [request] = requests(1, 2, 90, shared=932)
    expected = output_of(run_engine(engine_for(served, None, draft_tokens=0), [request])[0])
    for fixed_draft in (True, False):
        assert (
            output_of(run_engine(engine_for(served, HEADS / head, fixed_draft=fixed_draft), [request])[0]) == expected
        )


def test_an_assistant_reads_the_16_bit_cache_of_a_quantized_model(unrounded, tiny_model):
    served = family_model(tiny_model, "gemma4_text-moe", hidden_size=64, vocab_size=128, enable_moe_block=False)
    head, batch = HEADS / "mtp-assistant.gguf", requests(3, 40, 30)
    exact, rounded = (
        chain_logits(engine_for(served, head, quantize=quantize), TOKENS, [3]) for quantize in (None, "q8_0")
    )
    assert 0 < np.median(np.abs(rounded - exact)) < 0.1 * exact.std()
    plain, drafted = (run_engine(engine_for(served, each, quantize="q8_0"), batch) for each in (None, head))
    assert list(map(output_of, drafted)) == list(map(output_of, plain))


def bigram_model(folder):
    """Makes each token's likeliest successor a fixed one, without cycles. Returns the embedding and output matrix."""
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[:] = 0
        elif weight.ndim == 1:
            weight[:] = 1
    embedding = weights["model.embed_tokens.weight"] = np.random.default_rng(0).normal(size=(128, 64)).astype("f")
    output = weights["lm_head.weight"] = np.roll(embedding, 37, axis=0) / 11
    save_file(weights, folder / "model.safetensors")
    return embedding, output


def perfect_eagle3(tiny_model, folder):
    """Its window is one token, so attention copies the token's embedding, which the served output matrix then reads."""
    served = tiny_model(vocab_size=128, hidden_size=64, num_attention_heads=4, num_hidden_layers=6, dtype="float32")
    (_, output), ids = bigram_model(served), np.random.default_rng(1).permutation(128)
    zeros = {"fc": (64, 192), "midlayer.hidden_norm": (64,), "midlayer.mlp.down_proj": (64, 64)}
    zeros |= {f"midlayer.mlp.{part}_proj": (64, 64) for part in ("gate", "up")}
    zeros |= {f"midlayer.self_attn.{part}_proj": (64, 128) for part in "qk"}
    weights = {name: np.zeros(shape) for name, shape in zeros.items()}
    weights |= dict.fromkeys(["norm", "midlayer.input_layernorm", "midlayer.post_attention_layernorm"], np.ones(64))
    weights |= {"midlayer.self_attn.v_proj": np.eye(64, 128), "midlayer.self_attn.o_proj": np.eye(64)}
    tensors = {f"{name}.weight": each.astype("f") for name, each in (weights | {"lm_head": output[ids]}).items()}
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_key_value_heads": 2, "draft_vocab_size": 128}
    window = {"layer_types": ["sliding_attention"], "sliding_window": 1}
    tensors["d2t"] = ids - np.arange(128)
    return served, changed(HEADS / "authors", folder, tensors, norm_before_residual=True, **sizes, **window)


def perfect_assistant(tiny_model, folder):
    """It passes the token's embedding on to the served output matrix, in clusters of two tokens."""
    import transformers

    sizes = {"vocab_size": 128, "hidden_size": 64, "tie_word_embeddings": False, "final_logit_softcapping": None}
    served = family_model(tiny_model, "gemma4_unified_text", dtype="float32", **sizes)
    clusters = {"use_ordered_embeddings": True, "num_centroids": 64, "centroid_intermediate_top_k": 48}
    saved_assistant(transformers.AutoConfig.from_pretrained(served), folder / "random", **clusters)
    ordering = load_file(folder / "random/model.safetensors")["masked_embedding.token_ordering"]
    _, output = bigram_model(served)
    bigram_model(folder / "random")
    tensors = {
        "pre_projection.weight": np.eye(64, 128, dtype="f"),
        "masked_embedding.token_ordering": ordering,
        "masked_embedding.centroids.weight": output[ordering].reshape(64, 2, 64).sum(1),
    }
    return served, changed(folder / "random", folder, tensors)


@pytest.mark.parametrize("build", [perfect_eagle3, perfect_assistant])
def test_a_head_that_guesses_right_saves_steps_under_any_sampler(tiny_model, tmp_path, build):
    served, head = build(tiny_model, tmp_path)
    for sampling in SAMPLINGS:
        [request] = requests(1, 8, 60, sampling=sampling)
        [plain], [frames] = (run_engine(engine_for(served, each), [request]) for each in (None, head))
        assert output_of(frames) == output_of(plain)
        assert len(frames) < 22 < 40 < len(plain)
        assert sum(frame.sources.count(DRAFT_MODEL) for frame in frames) > 30


@pytest.mark.parametrize(
    ("served", "head", "fields", "cause"),
    [
        (GEMMA, "authors", {}, "another model: it needs a hidden size of 32, and the model has 64"),
        (LLAMA, "authors", {"vocab_size": 200}, "needs a vocabulary of 200, and the model has 128"),
        (LLAMA, "speculators", {"eagle_aux_hidden_state_layer_ids": [2, 18, 33]}, "layer 33, .* has layers 0 to 7"),
        (LLAMA, "authors", {"num_hidden_layers": 2, "architectures": ["LlamaForCausalLMEagle3"]}, "it has 2 layers"),
        (LLAMA, "authors", {"rope_scaling": {"type": "mrope"}}, "cannot run this head.*mrope"),
        (LLAMA, "authors", {"eagle_config": 3}, "cannot run this head"),
        (LLAMA, "assistant", {}, "the KV cache of a Gemma 4"),
        (GEMMA, "assistant", {"backbone_hidden_size": 1536}, "hidden size of 1536, and the model has 64"),
        (GEMMA, "assistant", {"num_centroids": 100}, "100 equal clusters of 128 tokens"),
        (LLAMA, "authors", {"architectures": ["DFlashDraftModel"]}, "block of tokens .* DFlash or DSpark"),
        (LLAMA, "speculators", {"speculators_model_type": "dspark"}, "block of tokens .* not supported"),
        (LLAMA, "speculators", {"speculators_model_type": "mlp", "architectures": []}, "other than EAGLE-3"),
    ],
    ids=lambda value: value.stem if isinstance(value, Path) else None,
)
async def test_a_head_is_refused_before_it_is_downloaded(
    aiohttp_server, monkeypatch, tmp_path, served, head, fields, cause
):
    folder = changed(HEADS / head, tmp_path, **fields)
    hub = await serve_hub(aiohttp_server, monkeypatch, folder, tmp_path / "cache")
    for name in ("owner/repo", str(folder)):
        with pytest.raises(DraftmeshError, match=f"^--draft-model: .*{cause}"):
            await to_thread(open_draft_model, name, open_model(str(served)))
    assert hub.fetched == ["config.json"]


def test_an_assistant_is_refused_for_a_gemma_with_other_keys(tiny_model):
    served = family_model(tiny_model, "gemma4_text-small", hidden_size=64, vocab_size=128)
    with pytest.raises(DraftmeshError, match="needs full layers with a KV head count of 1, and the model has 2"):
        open_draft_model(str(HEADS / "mtp-assistant.gguf"), open_model(str(served)))


@pytest.mark.parametrize(
    ("settings", "cause"), [({"device": "cuda"}, "give --device cpu"), ({"implementation": "generic"}, "generic out")]
)
def test_a_head_needs_the_cpu_kernels(settings, cause):
    with pytest.raises(DraftmeshError, match=cause):
        open_draft_model(str(HEADS / "authors"), open_model(str(LLAMA)), EngineSettings(**settings))


@pytest.mark.parametrize(
    ("served", "head", "tensors", "cause"),
    [
        (LLAMA, "authors", {"d2t": np.full(48, 100)}, "d2t must list distinct token ids below 128"),
        (LLAMA, "authors", {"d2t": -np.arange(48)}, "d2t must list distinct"),
        (LLAMA, "authors", {"d2t": None}, "scores 48 tokens, but lacks d2t"),
        (LLAMA, "authors", {"lm_head.weight": None}, "lacks lm_head.weight"),
        (LLAMA, "authors", {"input_norm.weight": np.ones(96, "f")}, "input_norm.weight, which config.json has no use"),
        (GEMMA, "assistant", {"masked_embedding.token_ordering": np.arange(128) - 1}, "token_ordering must list"),
    ],
    ids=lambda value: value.stem if isinstance(value, Path) else None,
)
def test_a_head_with_broken_weights_is_refused(tmp_path, served, head, tensors, cause):
    with pytest.raises(DraftmeshError, match=f"^--draft-model: .*{cause}"):
        engine_for(served, changed(HEADS / head, tmp_path, tensors))


def test_a_pickled_head_is_refused(tmp_path):
    folder = changed(HEADS / "authors", tmp_path)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(DraftmeshError, match="is a pickle, which is never read; convert it"):
        open_draft_model(str(folder), open_model(str(LLAMA)))


def test_a_head_with_a_tokenizer_must_have_the_served_token_ids(smollm, tiny_chat_model, tmp_path):
    served = open_model(str(smollm))
    sizes = {name: served.config[name] for name in ("hidden_size", "vocab_size")}
    folder = changed(HEADS / "authors", tmp_path, **sizes)
    assert open_draft_model(str(folder), served).path == folder
    shutil.copy(tiny_chat_model / "tokenizer.json", folder)
    with pytest.raises(DraftmeshError, match=r"token \d+ is .* Choose a head that was trained for --model"):
        open_draft_model(str(folder), served)


@pytest.mark.parametrize("head", ["authors", "speculators", "assistant", "eagle3-authors.gguf", "mtp-assistant.gguf"])
def test_a_head_cannot_be_served(head):
    with pytest.raises(DraftmeshError, match=r"cannot answer by itself.*Give it as --draft-model"):
        open_servable_model(str(HEADS / head), EngineSettings())


def test_a_block_head_in_a_gguf_is_refused(tmp_path):
    path = write_gguf(tmp_path / "dflash-tiny.gguf", {"general.architecture": "dflash"})
    for name in (path, tmp_path):
        with pytest.raises(DraftmeshError, match="DFlash or DSpark, which is not supported"):
            open_draft_model(str(name), open_model(str(LLAMA)))


def test_an_mtp_head_that_was_split_off_its_model_is_refused(tmp_path):
    tensors = {"blk.24.nextn.eh_proj.weight": Weight.of(np.zeros((32, 64), np.float32))}
    path = write_gguf(tmp_path / "mtp-tiny.gguf", {"general.architecture": "qwen35"}, tensors)
    with pytest.raises(DraftmeshError, match="a draft head other than EAGLE-3"):
        open_draft_model(str(path), open_model(str(LLAMA)))


def test_a_head_may_have_more_padding_than_the_served_model(tiny_model, tmp_path):
    """All its guesses are ids that the served model cannot embed."""
    served = tiny_model(vocab_size=8192, hidden_size=32, num_attention_heads=2, num_hidden_layers=6)
    weights = load_file(HEADS / "authors/model.safetensors")
    tensors = {"lm_head.weight": 30 * weights["lm_head.weight"][:32], "d2t": np.full(32, 8192)}
    engine = engine_for(served, changed(HEADS / "authors", tmp_path, tensors, vocab_size=8224, draft_vocab_size=32))
    batch = requests(3, 20, 20)
    expected = run_engine(engine_for(served, None), batch)
    assert list(map(output_of, run_engine(engine, batch))) == list(map(output_of, expected))
    assert engine.counts.proposer_passes


async def test_a_head_is_fetched_by_its_hub_id(aiohttp_server, monkeypatch, tmp_path):
    repo = shutil.copytree(HEADS / "assistant", tmp_path / "repo")
    hub, served = await serve_hub(aiohttp_server, monkeypatch, repo, tmp_path / "cache"), open_model(str(GEMMA))
    with pytest.raises(DraftmeshError, match="owner/repo is a Gemma 4 assistant, which cannot answer"):
        await to_thread(open_servable_model, "owner/repo", EngineSettings())
    assert hub.fetched == ["config.json"]
    assert (await run_command("pull", "owner/repo")).stdout.startswith("owner/repo is now at")
    assert (await to_thread(open_draft_model, "owner/repo", served)).weight_paths[0].is_file()

    for name in ("gemma4.gguf", "mtp-assistant.gguf", "eagle3-authors.gguf"):
        shutil.copy(HEADS / name, repo)
    hub.upload(repo)
    with pytest.raises(DraftmeshError, match="trained for another model"):
        await to_thread(open_draft_model, "owner/repo:eagle3", served)
    assert (await to_thread(open_draft_model, "owner/repo:mtp", served)).path.name == "mtp-assistant.gguf"
    assert hub.fetched == ["config.json", "model.safetensors", "mtp-assistant.gguf"]
