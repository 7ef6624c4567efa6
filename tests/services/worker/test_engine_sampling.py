import random
from collections import Counter

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.engine.engine import load_engine
from draftmesh.services.worker.runners.select import load_model
from draftmesh.services.worker.sampling.logprobs import logprobs_of
from draftmesh.services.worker.sampling.sampler import Sampler
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files import open_model
from draftmesh.shared.wire import Failure, GenerateRequest, ProcessorCall, Sampling
from tests.harness.models import (
    VOCABULARY,
    accepted_in,
    output_of,
    patched,
    prefilled_logits,
    run_engine,
    transformers_logits,
)

PAGE_GB = 16 * 2 * 2 * (16 + 32) * 4 / 2**30


@pytest.fixture(scope="module")
def folder(tiny_model):
    return tiny_model()


@pytest.fixture(scope="module")
def model(folder):
    return load_model(open_model(str(folder)), EngineSettings(kv_cache_gb=0.01, threads=1))


def engine_for(folder, pages=1000, **settings):
    settings = {"fixed_draft": True, "draft_tokens": 8, "kv_cache_gb": pages * PAGE_GB, "threads": 1} | settings
    return load_engine(open_model(str(folder)), EngineSettings(**settings))


def random_request(rng, opening):
    def some(*choices):
        return rng.choice([choices[0], *choices])

    sampling = Sampling(
        temperature=some(0, 0.3, 2),
        top_n_sigma=some(0, 1),
        top_k=some(0, 4),
        top_p=some(1, 0.5),
        min_p=some(0, 0.3),
        frequency_penalty=some(0, 0.4, -0.1),
        presence_penalty=some(0, 1),
        repetition_penalty=some(1, 1.3),
        logit_bias=some({}, {2: 3.0, 7: -100}),
        logits_processors=some([], [ProcessorCall("no_repeat_ngram", {"size": 2})]),
    )
    max_tokens = rng.choice([0, 1, 20, 50])
    return GenerateRequest(
        prompt_ids=[*opening[: rng.randrange(len(opening))], rng.randrange(VOCABULARY)],
        max_tokens=max_tokens,
        min_tokens=some(0, max_tokens // 2),
        stop_token_ids=some([], rng.sample(range(VOCABULARY), 4)),
        ignore_eos=some(False, True),
        logprobs=rng.choice([0, 3]),
        prompt_logprobs=some(False, True),
        seed=rng.randrange(2**63),
        sampling=sampling,
    )


def decode_plainly(model, request):
    """Makes a new sampler and new logits for every position. Gives the output and the logprobs of all tokens."""
    tokens, output = list(request.prompt_ids), []
    stops = request.stop_token_ids + ([] if request.ignore_eos else [2])
    while len(output) < request.max_tokens and not set(output) & set(stops):
        sampler = Sampler(replace(request, output_ids=output), frozenset({2}))
        output = [*output, sampler.sample(prefilled_logits(model, tokens + output)[-1])]
    tokens += output
    rows = zip(prefilled_logits(model, tokens), tokens[1:], strict=False)
    return output, [logprobs_of(row, token, request.logprobs) for row, token in rows]


@pytest.fixture(scope="module")
def reference(model):
    rng = random.Random(0)
    opening = rng.choices(range(VOCABULARY), k=70)
    requests = [random_request(rng, opening) for _ in range(60)]
    return [(request, *decode_plainly(model, request)) for request in requests]


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_batch_tokens": 24}, {"pages": 8, "max_batch_tokens": 16}],
    ids=["batched", "chunked", "tight"],
)
def test_tokens_and_logprobs_have_the_bits_of_plain_decoding(folder, reference, settings):
    engine = engine_for(folder, max_running=6, **settings)
    results = run_engine(engine, [replace(request, prediction_ids=output) for request, output, _ in reference])
    for (request, output, logprobs), frames in zip(reference, results, strict=True):
        split = len(request.prompt_ids) - 1
        assert output_of(frames) == output
        assert [entry for frame in frames for entry in frame.logprobs] == logprobs[split:]
        assert frames[0].prompt_logprobs == (logprobs[:split] if request.prompt_logprobs else [])
        assert not any(frame.prompt_logprobs for frame in frames[1:])
        assert len(output) >= request.min_tokens
        stopped = output and (output[-1] in request.stop_token_ids or (output[-1] == 2 and not request.ignore_eos))
        assert frames[-1].finish_reason == ("stop" if stopped else "length")
    assert sum(map(accepted_in, results)) > 200
    assert sum(frames[0].cached_tokens for frames in results) > 200
    assert (engine.scheduler.preemptions > 0) == ("pages" in settings)
    assert engine.pool.available == engine.pool.total


@pytest.mark.parametrize("implementation", ["fast", "generic"])
def test_prompt_logprobs_are_those_of_transformers_after_a_preemption_in_mid_prompt(folder, implementation):
    engine = engine_for(folder, max_batch_tokens=24, implementation=implementation)
    prompt, frames = list(range(100)), []
    sequence = engine.admit(GenerateRequest(prompt_ids=prompt, max_tokens=0, prompt_logprobs=True), frames.append)
    engine.add(sequence)
    engine.step()
    engine.scheduler.remove(sequence)
    engine.add(sequence)
    run_engine(engine, [])
    [step] = frames
    expected = torch.tensor(transformers_logits(folder, [prompt])[0]).log_softmax(1)[range(99), prompt[1:]]
    assert (step.tokens, step.finish_reason) == ([], "length")
    assert [entry.own for entry in step.prompt_logprobs] == pytest.approx(expected.tolist(), abs=1e-4)


def test_drafted_tokens_follow_the_filtered_distribution(folder, model):
    """The second token is sampled at a drafted node whenever the draft holds the first."""
    prompt, count = [9, 8, 7], 2000
    sampling = Sampling(temperature=0.8, top_k=6, top_p=0.7, presence_penalty=0.5)

    def chances(output):
        logits = prefilled_logits(model, prompt + output)[-1].astype(np.float64)
        logits[output] -= 0.5
        tokens = (-logits).argsort()[:6]
        weights = np.exp(logits[tokens] / 0.8)
        kept = weights.cumsum() - weights < 0.7 * weights.sum()
        return zip(tokens[kept].tolist(), weights[kept] / weights[kept].sum(), strict=True)

    expected = {(first, second): count * p * q for first, p in chances([]) for second, q in chances([first])}
    request = GenerateRequest(prompt_ids=prompt, max_tokens=3, ignore_eos=True, sampling=sampling)
    results = run_engine(engine_for(folder, max_running=16), [replace(request, seed=seed) for seed in range(count)])
    seen = Counter(tuple(output_of(frames)[:2]) for frames in results)

    assert seen.keys() == expected.keys()
    statistic = sum((seen[pair] - mean) ** 2 / mean for pair, mean in expected.items())
    assert torch.special.gammaincc(torch.tensor(len(expected) - 1) / 2, torch.tensor(statistic / 2)) > 0.001
    assert sum(map(accepted_in, results)) > count / 2


@pytest.mark.parametrize("max_tokens", [1, 5])
@pytest.mark.parametrize("length", [17, 32, 33, 100, 128, 150])
def test_the_samples_of_a_prompt_compute_its_full_pages_once(folder, length, max_tokens):
    engine, positions = engine_for(folder, max_batch_tokens=64), Counter()
    run = engine.runner.run
    engine.runner = patched(engine.runner, run=lambda batch, _: positions.update(batch.positions) or run(batch))
    request = GenerateRequest(prompt_ids=[n % 90 for n in range(length)], max_tokens=max_tokens, ignore_eos=True)
    results = run_engine(engine, [replace(request, sample_index=index) for index in range(8)])
    assert {positions[position] for position in range((length - 1) // 16 * 16)} == {1}
    assert len({tuple(output_of(frames)) for frames in results}) > 4


def test_running_out_of_tokens_fails_one_request_after_the_same_output_with_and_without_drafts(folder):
    sampling = Sampling(temperature=0, logits_processors=[ProcessorCall("no_repeat_ngram", {"size": 1})])
    doomed = GenerateRequest(prompt_ids=[5], max_tokens=200, ignore_eos=True, sampling=sampling, speculation=False)
    engine = engine_for(folder)
    plain, neighbour = run_engine(engine, [doomed, replace(doomed, sampling=Sampling())])
    output = output_of(plain[:-1])
    [drafted] = run_engine(engine, [replace(doomed, speculation=True, prediction_ids=output * 2)])
    assert sorted(output) == list(range(VOCABULARY))
    assert output_of(drafted[:-1]) == output
    assert drafted[-2].sources[-1] >= 0  # The fault came at a drafted node.
    assert drafted[-1] == plain[-1] == Failure(plain[-1].message, 400)
    assert len(output_of(neighbour)) == 200
    assert engine.pool.available == engine.pool.total


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("stop_token_ids", {"stop_token_ids": [VOCABULARY]}),
        ("logit_bias", {"sampling": Sampling(logit_bias={-1: 1})}),
        ("logits_processors", {"sampling": Sampling(logits_processors=[ProcessorCall("os.system")])}),
    ],
)
def test_admission_names_the_bad_field(folder, param, fields):
    with pytest.raises(DraftmeshError) as refusal:
        engine_for(folder).admit(GenerateRequest(prompt_ids=[1], max_tokens=1, **fields), print)
    assert (refusal.value.status, refusal.value.param) == (400, param)
