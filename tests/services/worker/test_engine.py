import random

import msgspec
import numpy as np
import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.draft.step_cost import StepCost
from draftmesh.services.worker.engine.engine import load_engine
from draftmesh.services.worker.runners.select import load_model
from draftmesh.services.worker.sampling.sampler import Sampler
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files import open_model
from draftmesh.shared.wire import Failure, GenerateRequest, Sampling
from tests.harness.models import VOCABULARY, accepted_in, output_of, patched, prefilled_logits, run_engine

PAGE_GB = 16 * 2 * 2 * (16 + 32) * 4 / 2**30
SAMPLINGS = [Sampling(temperature=0), Sampling(temperature=0.2), Sampling(temperature=3, top_n_sigma=0.4)]


@pytest.fixture(scope="module")
def folder(tiny_model):
    return tiny_model()


class FixedCost(StepCost):
    """A device on which rows are nearly free, whatever this one's timings are."""

    def __init__(self):
        super().__init__({1: 1.0, 64: 1.2, 256: 4.0}, pair_s=1e-7)

    def observe(self, rows, attention_s, seconds):
        pass


def engine_for(folder, pages=1000, **settings):
    settings = {"fixed_draft": True, "draft_tokens": 12, "kv_cache_gb": pages * PAGE_GB} | settings
    return load_engine(open_model(str(folder)), EngineSettings(**settings))


def random_requests(count, seed=0):
    rng = random.Random(seed)
    openings = [[rng.randrange(VOCABULARY) for _ in range(150)] for _ in range(3)]
    return [
        GenerateRequest(
            prompt_ids=[*rng.choice(openings)[: rng.randrange(150)], rng.randrange(VOCABULARY)],
            max_tokens=rng.randint(1, 60),
            seed=rng.randrange(-(2**63), 2**63),
            sampling=rng.choice(SAMPLINGS),
            ignore_eos=rng.random() < 0.5,
        )
        for _ in range(count)
    ]


def decode_plainly(model, request):
    """Computes every position anew, with no engine. Gives the output and the logits that it was sampled from."""
    output, rows, sampler = [], [], Sampler(request)
    while len(output) < request.max_tokens and (request.ignore_eos or 2 not in output):
        rows.append(prefilled_logits(model, request.prompt_ids + output)[-1])
        output.append(sampler.sample(rows[-1]))
    return output, rows


@pytest.fixture(scope="module")
def reference(folder):
    model, requests = (
        load_model(open_model(str(folder)), EngineSettings(kv_cache_gb=0.01, threads=1)),
        random_requests(100),
    )
    return requests, [decode_plainly(model, request) for request in requests]


@pytest.mark.parametrize(
    "settings",
    [{"threads": 1}, {"threads": 2, "max_batch_tokens": 48}, {"pages": 30}, {"fixed_draft": False}],
    ids=["batched", "chunked", "preempted", "adaptive"],
)
def test_every_token_is_sampled_from_the_same_bits_as_in_plain_decoding(folder, reference, monkeypatch, settings):
    requests, expected = reference
    seen, sample = {}, Sampler.sample

    def recording(sampler, logits):
        seen.setdefault(sampler._request.seed, []).append(logits.copy())
        return sample(sampler, logits)

    monkeypatch.setattr(Sampler, "sample", recording)
    monkeypatch.setattr("draftmesh.services.worker.engine.engine.measure_step_cost", lambda *_: FixedCost())
    engine = engine_for(folder, max_running=8, **settings)
    results = run_engine(engine, requests)

    for request, frames, (output, rows) in zip(requests, results, expected, strict=True):
        assert output_of(frames) == output
        assert np.array_equal(seen[request.seed], rows)
        assert frames[-1].finish_reason == ("stop" if output[-1] == 2 and not request.ignore_eos else "length")
    assert sum(map(accepted_in, results)) > 300
    assert sum(frames[0].cached_tokens for frames in results) > 1000
    assert (engine.scheduler.preemptions > 0) == ("pages" in settings)
    assert engine.pool.available == engine.pool.total


def test_the_generic_path_gives_the_same_output(folder, reference):
    requests, expected = (part[:20] for part in reference)
    results = run_engine(engine_for(folder, implementation="generic"), requests)
    assert [output_of(frames) for frames in results] == [output for output, _ in expected]
    assert sum(map(accepted_in, results)) > 30


def test_nothing_is_drafted_with_speculation_off(folder, reference):
    requests = [msgspec.structs.replace(request, speculation=False) for request in reference[0]]
    results = run_engine(engine_for(folder), requests)
    assert [output_of(frames) for frames in results] == [output for output, _ in reference[1]]
    assert not any(frame.drafted for frames in results for frame in frames)


def test_a_resumed_request_goes_on_where_it_was(folder, reference):
    request, (output, _) = max(zip(*reference, strict=True), key=lambda pair: len(pair[1][0]))
    [frames] = run_engine(engine_for(folder), [msgspec.structs.replace(request, output_ids=output[:25])])
    assert output_of(frames) == output[25:]


def test_a_scope_and_a_flush_hide_earlier_requests(folder):
    engine = engine_for(folder)
    request = GenerateRequest(prompt_ids=list(range(40)), max_tokens=30, ignore_eos=True, scope="a")

    def traces(request):
        [frames] = run_engine(engine, [request])
        return frames[0].cached_tokens, accepted_in(frames)

    cold = traces(request)
    cached, accepted = traces(request)
    assert (cold[0], cached) == (0, 32)
    assert accepted > cold[1] + 10
    assert traces(msgspec.structs.replace(request, scope="b")) == cold
    engine.flush()
    assert traces(request) == cold


def test_simultaneous_requests_compute_a_shared_prompt_once(folder):
    requests = [GenerateRequest(prompt_ids=list(range(100)), max_tokens=2, sample_index=index) for index in range(3)]
    assert [frames[0].cached_tokens for frames in run_engine(engine_for(folder), requests)] == [0, 96, 96]


def test_a_request_may_fill_the_whole_cache_but_not_more(folder):
    engine = engine_for(folder, pages=4)
    request = GenerateRequest(prompt_ids=[5] * 30, max_tokens=34, ignore_eos=True)
    assert [len(output_of(frames)) for frames in run_engine(engine, [request] * 3)] == [34] * 3
    with pytest.raises(DraftmeshError, match=r"length is 64 tokens, but .* come to 65"):
        engine.admit(msgspec.structs.replace(request, max_tokens=35), print)
    with pytest.raises(DraftmeshError, match="between 0 and 100"):
        engine.admit(msgspec.structs.replace(request, prompt_ids=[VOCABULARY]), print)


def test_ending_and_flushing_at_random_moments_harms_no_other_request(folder, reference):
    rng, engine = random.Random(3), engine_for(folder, pages=40, max_batch_tokens=64)
    frames = [[] for _ in reference[0]]
    sequences = [engine.admit(request, own.append) for request, own in zip(reference[0], frames, strict=True)]
    for sequence in sequences:
        engine.add(sequence)
    while not engine.idle:
        engine.step()
        if rng.random() < 0.1:
            engine.flush()
        if rng.random() < 0.3:
            engine.end(rng.choice(sequences[::2]))
    for index, (own, (output, _)) in enumerate(zip(frames, reference[1], strict=True)):
        assert output_of(own) == (output if index % 2 else output[: len(output_of(own))])
    assert engine.pool.available == engine.pool.total


def test_a_failed_step_fails_its_requests_and_the_engine_goes_on(folder, reference):
    engine, request = engine_for(folder), reference[0][0]
    model = engine.runner
    engine.runner = patched(model, run=lambda *_: 1 / 0)
    [[frame]] = run_engine(engine, [request])
    assert isinstance(frame, Failure)
    engine.runner = model
    assert output_of(run_engine(engine, [request])[0]) == reference[1][0][0]


def test_a_request_that_finished_before_a_fault_in_its_step_is_answered(folder, monkeypatch):
    engine, frames = engine_for(folder), ([], [])
    first, second = (engine.admit(GenerateRequest(prompt_ids=[5], max_tokens=1), own.append) for own in frames)
    monkeypatch.setattr(second.sampler, "sample", lambda logits: 1 / 0)
    engine.add(first)
    engine.add(second)
    engine.step()
    [[step], [failure]] = frames
    assert (step.finish_reason, failure.status) == ("length", 500)
