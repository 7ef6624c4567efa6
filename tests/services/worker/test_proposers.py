"""A draft model and an MTP head as draft sources."""

import random
from array import array
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from draftmesh.cython_ext.draft.drafter import Drafter
from draftmesh.cython_ext.draft.source_names import SOURCES
from draftmesh.cython_ext.sampling.ranking import SamplerRanker
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.draft.draft_model import open_draft_model
from draftmesh.services.worker.draft.step_cost import StepCost
from draftmesh.services.worker.draft.tree import Tree
from draftmesh.services.worker.engine.engine import load_engine
from draftmesh.services.worker.runners.batch import Batch
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files import open_model
from draftmesh.shared.wire import GenerateRequest, Sampling
from tests.harness.families import add_mtp_head, family_model
from tests.harness.models import load, output_of, prefilled_logits, random_tokens, run_engine

DRAFT_MODEL, MTP = SOURCES.index("draft_model"), SOURCES.index("mtp")
SAMPLINGS = [Sampling(temperature=0), Sampling(temperature=1), Sampling(temperature=1.5, top_k=5, top_p=0.8)]


@pytest.fixture(autouse=True)
def any_tokenizer(monkeypatch):
    """Skips the check of the draft model's tokenizer, because random models have no tokenizer."""
    monkeypatch.setattr("draftmesh.services.worker.engine.engine.open_draft_model", lambda name, *_: open_model(name))


def engine_for(folder, draft_model=None, **settings):
    settings = {"fixed_draft": True, "draft_tokens": 8, "kv_cache_gb": 0.05, "threads": 1} | settings
    return load_engine(
        open_model(str(folder)), EngineSettings(draft_model=draft_model and str(draft_model), **settings)
    )


def requests(count=6, prompt=40, max_tokens=40, **fields):
    rng = random.Random(0)
    return [
        GenerateRequest(
            prompt_ids=random_tokens(rng, rng.randint(prompt // 2, prompt)),
            max_tokens=max_tokens,
            seed=seed,
            ignore_eos=True,
            **{"sampling": SAMPLINGS[seed % 3]} | fields,
        )
        for seed in range(count)
    ]


def watched(engine):
    """Returns a list to which each guess of the engine's proposer adds its (text, path, logits)."""
    proposer, seen = engine.speculator.proposers[0], []
    logits = proposer.logits

    def recording(asked):
        rows = logits(asked)
        nodes = [(list(sequence.tokens), list(path)) for sequence, paths in asked.items() for path in paths]
        seen.extend((*node, row.values.copy()) for node, row in zip(nodes, rows, strict=True))
        return rows

    proposer.logits = recording
    return seen


def share_of(source, results):
    sources = [each for frames in results for frame in frames for each in frame.sources]
    return sources.count(source) / len(sources)


def assert_same_output(engine, batch):
    results = run_engine(engine, batch)
    engine.speculator.proposers = ()
    assert list(map(output_of, results)) == list(map(output_of, run_engine(engine, batch)))
    return results


@pytest.mark.parametrize("family", ["smollm3", "qwen3_5_text", "gemma3_text"])
def test_a_draft_model_guesses_from_the_text_and_the_path_alone(tiny_model, family):
    folder = family_model(tiny_model, family)
    engine = engine_for(tiny_model(), folder, max_running=4)
    seen, plain = watched(engine), load(folder)
    assert_same_output(engine, requests(max_tokens=20))
    assert {len(path) for _, path, _ in seen} >= {0, 1, 2}
    for text, path, logits in seen:
        assert np.array_equal(logits, prefilled_logits(plain, text + path)[-1])


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_model_that_drafts_for_itself_is_right_under_any_sampler(tiny_model, sampling):
    folder = tiny_model(initializer_range=0.3)  # The drafter trusts a model no more than its own probabilities do.
    results = assert_same_output(engine_for(folder, folder), requests(sampling=sampling))
    assert sum(map(len, results)) < 6 * 40 / 2.5
    assert share_of(DRAFT_MODEL, results) > 0.5


def test_a_draft_model_reads_the_start_and_the_end_of_a_long_text(tiny_model):
    draft = tiny_model(max_position_embeddings=128, vocab_size=90)
    engine = engine_for(tiny_model(), draft)
    seen, plain = watched(engine), load(draft)
    assert_same_output(engine, requests(1, prompt=600, max_tokens=150))
    for text, path, logits in seen[::40]:
        known = [min(token, 89) for token in text + path]
        ends = (known[:4] + known[-length:] for length in range(50, 124))
        assert any(np.array_equal(logits, prefilled_logits(plain, each)[-1]) for each in ends)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_an_mtp_head_agrees_with_plain_torch(tiny_model, family):
    folder = family_model(tiny_model, family, hidden_size=96)
    reference = add_mtp_head(folder)
    engine = engine_for(folder, max_batch_tokens=32)
    seen = watched(engine)
    results = assert_same_output(engine, requests(3))
    assert any(MTP in frame.drafted for frames in results for frame in frames)
    assert {len(path) for _, path, _ in seen[::11]} == {0, 1, 2}
    for text, path, logits in seen[::11]:
        assert np.abs(logits - reference(text, path)).max() < 3e-4
    tokens = random_tokens(random.Random(0), 50)
    assert np.array_equal(prefilled_logits(load(folder), tokens), prefilled_logits(load(folder, mtp=False), tokens))


def test_the_head_of_a_gguf_from_llama_cpps_converter_is_the_one_that_it_was_made_from():
    converted = Path(__file__).with_name("converted")
    model, tokens = load(converted / "qwen3_5_mtp.gguf"), random_tokens(random.Random(0), 400)[:40]
    served, head = Batch(3), Batch(3)
    served.add(range(3), 0, tokens[:-1], outputs=0)
    head.add(range(3), 0, tokens[1:], outputs=1)
    head.input_hidden = model.run(served).hidden(range(39))
    expected = load_file(converted / "mtp_logits.safetensors")["logits"]
    assert np.abs(model.mtp_head.run(head).logits[0] - expected).max() < 3e-4


def test_a_model_whose_head_is_incomplete_is_served_without_it(tiny_model):
    folder = family_model(tiny_model, "qwen3_5_text", hidden_size=96, dtype="float32")
    path = folder / "model.safetensors"
    save_file(load_file(path) | {"mtp.fc.weight": np.ones((96, 192), np.float32)}, path)
    assert engine_for(folder).runner.mtp_head is None


class KnownCost(StepCost):
    def observe(self, rows, attention_s, seconds):
        pass


def budgeted(monkeypatch, folder, draft_model):
    """Returns an engine with a CPU's step costs, and a draft model that costs a tenth of the served one."""
    for module, size in ("engine.engine", 1.0), ("draft.proposers", 0.1):
        cost = KnownCost({1: size, 4: 1.3 * size, 256: 70 * size}, 0)
        monkeypatch.setattr(f"draftmesh.services.worker.{module}.measure_step_cost", lambda *_, cost=cost: cost)
    engine = engine_for(folder, draft_model, fixed_draft=False)
    monkeypatch.setattr(engine.speculator, "observe", lambda *_: None)
    return engine


def test_the_budget_runs_a_model_only_where_it_pays(tiny_model, monkeypatch):
    folder, [request] = tiny_model(), requests(1, max_tokens=200, sampling=SAMPLINGS[1])

    def passes(draft_model, batch):
        engine = budgeted(monkeypatch, folder, draft_model)
        return run_engine(engine, batch), engine.speculator.model_budget.passes

    [frames], useful = passes(folder, [request])
    assert useful > 120
    assert len(frames) < 80
    # One that is always wrong is given up, and none is run where the text is sure or the rows are dear.
    assert (
        passes(
            tiny_model(initializer_range=1.0, num_hidden_layers=1),
            [
                GenerateRequest(
                    prompt_ids=request.prompt_ids,
                    max_tokens=200,
                    ignore_eos=True,
                    sampling=Sampling(temperature=0, frequency_penalty=2),
                )
            ],
        )[1]
        < 60
    )
    assert passes(folder, requests(1, max_tokens=200, sampling=SAMPLINGS[1], prediction_ids=output_of(frames)))[1] < 30
    assert passes(folder, requests(32, max_tokens=10, sampling=SAMPLINGS[1]))[1] == 0


def test_guesses_are_blended_with_the_text_and_last_one_step():
    session = Drafter().open(array("i", [*range(10, 40), 1, 10]), ranker=SamplerRanker())
    session.guess(DRAFT_MODEL, (11,), array("f", [0.0, -3.0]), array("i", [7, 12]))
    draft = session.propose(40)
    assert (draft.tokens[:2], draft.parents[:2], draft.sources[:2]) == ([11, 7], [-1, 0], [0, DRAFT_MODEL])
    assert [11, 12] in Tree(draft.tokens, draft.parents).paths()
    session.extend(array("i", [11]))
    assert 7 not in session.propose(40).tokens


def test_a_draft_model_with_other_token_ids_is_refused(smollm, tiny_chat_model):
    with pytest.raises(DraftmeshError, match=r"needs the token ids of --model, but token \d+ is"):
        open_draft_model(str(tiny_chat_model), open_model(str(smollm)))
    with pytest.raises(DraftmeshError, match="no file or folder /none; check --draft-model"):
        open_draft_model("/none", open_model(str(smollm)))
    assert open_draft_model(str(smollm), open_model(str(smollm))).path == smollm
