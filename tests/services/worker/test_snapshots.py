"""The engine on models with recurrent or sliding layers: the same bits, the prefix cache, and its KV events."""

import dataclasses
import random
from array import array

import msgspec
import numpy as np
import pytest

from draftmesh.cython_ext.kv.block_index import BlockIndex
from draftmesh.cython_ext.kv.events import decode_batch
from draftmesh.services.worker.draft.speculator import Speculator
from draftmesh.services.worker.engine.engine import Engine
from draftmesh.services.worker.kv_publisher import _encode
from draftmesh.services.worker.sampling.sampler import Sampler
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.drafting import new_drafter
from draftmesh.shared.wire import GenerateRequest, Sampling
from tests.harness.families import FAMILIES
from tests.harness.models import accepted_in, load, output_of, prefilled_logits, random_tokens, run_engine

MODELS = {name: FAMILIES[name] for name in ("qwen3_5_moe_text", "lfm2", "gemma4_text-small")}
MODELS["mistral"] = {"sliding_window": 5}  # No full layer, and accepted paths that are longer than the window.


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tiny_model):
    return tiny_model(request.param.partition("-")[0], **MODELS[request.param])


def engine_for(folder, max_batch_tokens=96, **capacity):
    """`capacity` lowers the runner's numbers of pages, window pages or states."""
    model, settings = load(folder, threads=1), EngineSettings(max_batch_tokens=max_batch_tokens, max_running=6)
    lower = {name: min(count, getattr(model.capacity, name)) for name, count in capacity.items()}
    model.capacity = dataclasses.replace(model.capacity, **lower)
    return Engine(model, Speculator(new_drafter(settings), 20, None), None, frozenset(), settings)


def random_requests(count):
    rng = random.Random(0)
    openings = [random_tokens(rng, 200) for _ in range(3)]
    prompts = [
        rng.choice(openings)[: rng.choice([3, 70, 130, 200])] + random_tokens(rng, rng.choice([0, 1, 20]))
        for _ in range(count)
    ]
    samplings = [Sampling(temperature=0), Sampling(temperature=0.1)]
    return [
        GenerateRequest(prompt_ids=prompt, max_tokens=rng.randint(1, 90), seed=seed, sampling=rng.choice(samplings))
        for seed, prompt in enumerate(prompts)
    ]


@pytest.mark.parametrize(
    "capacity", [{}, {"pages": 30}, {"states": 3, "window_pages": 12}], ids=["roomy", "few pages", "few snapshots"]
)
def test_every_token_is_sampled_from_the_same_bits_as_in_one_prefill(folder, monkeypatch, capacity):
    seen, sample = {}, Sampler.sample

    def recording(sampler, logits):
        seen.setdefault(sampler._request.seed, []).append(logits.copy())
        return sample(sampler, logits)

    monkeypatch.setattr(Sampler, "sample", recording)
    engine, requests, alone = engine_for(folder, **capacity), random_requests(60), load(folder)
    results = run_engine(engine, requests)
    # In the crowd, running requests may take all of a few states. Alone, a repeated prompt must find its snapshot.
    for seed in 60, 61:
        requests.append(GenerateRequest(prompt_ids=list(range(70)), max_tokens=3, seed=seed))
        results += run_engine(engine, requests[-1:])
    for request, frames in zip(requests, results, strict=True):
        expected = prefilled_logits(alone, request.prompt_ids + output_of(frames)[:-1], chunk=400)
        assert np.array_equal(seen[request.seed], expected[-request.max_tokens :])
    assert sum(map(accepted_in, results)) > 100
    assert sum(frames[0].cached_tokens for frames in results) > (0 if capacity else 2000)
    assert engine.scheduler.preemptions > 0 or "pages" not in capacity
    assert_all_is_free(engine)


def assert_all_is_free(engine):
    engine.flush()
    pool, capacity = engine.pool, engine.runner.capacity
    assert (pool.available - len(pool._idle), len(pool._states._free), len(pool._window_pages._free)) == (
        capacity.pages,
        capacity.states,
        capacity.window_pages,
    )


def test_sitting_out_steps_and_giving_up_slots_changes_no_bit(folder):
    rng = random.Random(5)
    plain = [msgspec.structs.replace(request, logprobs=0) for request in random_requests(24)]
    engine, frames = engine_for(folder, pages=60), [[] for _ in plain]
    for request, own in zip(plain, frames, strict=True):
        fields = {"tenant": rng.choice("ab"), "priority": rng.choice([-1, 0, 1, 1, 2**63 - 1])}
        engine.add(engine.admit(msgspec.structs.replace(request, **fields), own.append))
        engine.step()
    while not engine.idle:
        engine.step()
    for found, expected in zip(frames, run_engine(engine_for(folder), plain), strict=True):
        assert output_of(found) == output_of(expected)
        assert [each for step in found for each in step.logprobs] == [
            each for step in expected for each in step.logprobs
        ]
    assert engine.scheduler.preemptions > 0
    assert_all_is_free(engine)


def test_ending_and_flushing_at_random_moments_harms_no_other_request(folder):
    requests, rng = random_requests(40), random.Random(3)
    expected = run_engine(engine_for(folder), requests)
    engine, frames = engine_for(folder, pages=50, states=5, window_pages=20), [[] for _ in requests]
    sequences = [engine.admit(request, own.append) for request, own in zip(requests, frames, strict=True)]
    for sequence in sequences:
        engine.add(sequence)
    while not engine.idle:
        engine.step()
        if rng.random() < 0.05:
            engine.flush()
        if rng.random() < 0.1:
            engine.end(rng.choice(sequences[::2]))
    assert list(map(output_of, frames[1::2])) == list(map(output_of, expected[1::2]))
    assert_all_is_free(engine)


def answer(engine, prompt, max_tokens=1):
    [frames] = run_engine(engine, [GenerateRequest(prompt_ids=prompt, max_tokens=max_tokens, seed=0)])
    return output_of(frames), frames[0].cached_tokens


def test_an_agents_next_turn_does_not_read_its_conversation_again(folder):
    engine, rng = engine_for(folder), random.Random(0)
    system, question = random_tokens(rng, 300), random_tokens(rng, 100)
    output, _ = answer(engine, system + question, 200)
    assert answer(engine, system + question + output + [7] * 30)[1] > 600 - 64
    assert answer(engine, system + question[:-4] + [7] * 30)[1] == 384  # The template rewrote the end of the turn.
    answer(engine, system + [8] * 100)
    assert answer(engine, system + [9] * 100)[1] == 288


def test_simultaneous_requests_compute_a_shared_prompt_once(folder):
    requests = [GenerateRequest(prompt_ids=[*range(100), *[index] * 50], max_tokens=2) for index in range(3)]
    assert [frames[0].cached_tokens for frames in run_engine(engine_for(folder), requests)] == [0, 96, 96]


def test_kv_events_claim_exactly_what_a_request_then_reuses(folder):
    engine, index, rng = engine_for(folder, pages=70, states=6, window_pages=14), BlockIndex(16), random.Random(1)
    engine.pool.changes, source, texts, reused = [], index.add_source("pod", 0, "m"), [[1]], 0
    for _ in range(80):
        text = rng.choice(texts[-4:])[:700]
        prompt = text[: rng.choice([len(text), rng.randint(0, len(text))])] + random_tokens(rng, rng.randint(1, 90))
        claimed = 16 * index.score("m", array("I", prompt[:-1])).get("pod", 0)
        output, cached = answer(engine, prompt, rng.randint(1, 80))
        assert cached == claimed
        reused += cached
        texts.append(prompt + output)
        index.apply(source, decode_batch(_encode(engine.pool.changes)))
        engine.pool.changes = []
    assert reused > 2000
    assert index.evictions > 50
    assert not index.skips


def test_a_long_context_holds_one_window_of_sliding_pages(tiny_model):
    engine = engine_for(tiny_model("gpt_oss", **FAMILIES["gpt_oss"]), max_batch_tokens=32)
    pages, most = engine.pool._window_pages, 0
    engine.add(engine.admit(GenerateRequest(prompt_ids=[5] * 900, max_tokens=100), lambda frame: None))
    while not engine.idle:
        engine.step()
        most = max(most, engine.runner.capacity.window_pages - len(pages._free))
    assert most <= 4 * 3  # Of its own, and of three snapshots, where a full layer has 63.


def test_a_request_that_was_given_up_leaves_what_it_had_read(folder):
    engine, prompt = engine_for(folder), random_tokens(random.Random(0), 700)
    engine.add(sequence := engine.admit(GenerateRequest(prompt_ids=prompt, max_tokens=1), print))
    while sequence.cached < 560:
        engine.step()
    engine.end(sequence)
    assert answer(engine, prompt)[1] == 512
