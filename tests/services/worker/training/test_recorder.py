"""The rows that are recorded from the engine, against running each row's text alone."""

import random

import numpy as np
import pytest

from draftmesh.cython_ext.draft.source_names import SOURCES
from draftmesh.services.worker.engine.engine import load_engine
from draftmesh.services.worker.models.decoder import LAST_LAYER
from draftmesh.services.worker.runners.batch import Batch, pages_for
from draftmesh.services.worker.runners.output import DeviceSamples, StepOutput
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.training import recorder
from draftmesh.services.worker.training.recorder import Order, Owner, Recorder
from draftmesh.shared.model_files import open_model
from draftmesh.shared.wire import GenerateRequest, Sampling
from tests.harness.models import load, output_of, patched, random_tokens, run_engine

LAYERS = (1, LAST_LAYER)
PAGE_GB = 16 * 2 * 2 * (16 + 32) * 4 / 2**30


@pytest.fixture(scope="module")
def model(tiny_chat_model):
    return load(tiny_chat_model, LAYERS, threads=1)


@pytest.fixture
def recording_engine(tiny_chat_model):
    def start(start_of=lambda request: len(request.prompt_ids), *, pages=500, keeps_prompt=True, **options):
        def order_for(sequence):
            request = sequence.request
            owner = Owner(request.tenant, "")
            return Order(
                owner=owner, start=start_of(request), id=request.seed, held_out=False, keeps_prompt=keeps_prompt
            )

        settings = EngineSettings(
            fixed_draft=True, draft_tokens=12, kv_cache_gb=pages * PAGE_GB, max_batch_tokens=64, threads=1
        )
        engine = load_engine(open_model(str(tiny_chat_model)), settings)
        engine.runner = load(tiny_chat_model, LAYERS, threads=1)
        engine.recorder = Recorder(LAYERS, order_for, **options)
        return engine

    return start


def requests(count, max_tokens=40):
    rng = random.Random(0)
    return [
        GenerateRequest(
            prompt_ids=random_tokens(rng, rng.randint(1, 90)),
            max_tokens=max_tokens,
            seed=seed,
            ignore_eos=True,
            sampling=Sampling(temperature=rng.choice([0, 0.3])),
        )
        for seed in range(count)
    ]


def taken(engine):
    return [example for _, example in engine.recorder.take()]


def text_of(example, row):
    return example.prompt_ids.tolist() if row < 0 else [*text_of(example, example.parents[row]), example.tokens[row]]


def assert_true_rows(model, example, rows):
    for row in rows:
        text = text_of(example, row)
        batch = Batch(pages_for(len(text)))
        batch.add(range(pages_for(len(text))), 0, text, outputs=1)
        output = model.run(batch)
        states = np.array([output.hidden([len(text) - 1], layer)[0] for layer in LAYERS], np.float64)
        assert np.abs(example.states[row] - states / np.sqrt((states**2).mean(1, keepdims=True))).max() < 4e-3
        logits = output.logits[0].astype(np.float64)
        assert example.top_ids[row].tolist() == np.argsort(-logits, kind="stable")[:8].tolist()
        logprobs = logits - np.log(np.exp(logits).sum())
        assert np.abs(example.top_logprobs[row] - logprobs[example.top_ids[row]]).max() < 1e-4


@pytest.mark.parametrize("pages", [500, 14], ids=["roomy", "preempting"])
def test_every_row_is_true_and_the_path_is_the_answer(recording_engine, model, pages):
    engine, asked = recording_engine(pages=pages), requests(6)
    answers = list(map(output_of, run_engine(engine, asked)))
    examples = sorted(taken(engine), key=lambda example: example.id)
    assert (engine.scheduler.preemptions > 0) == (pages == 14)
    assert sum(not each for example in examples for each in example.accepted) > 100
    for example, request, answer in zip(examples, asked, answers, strict=True):
        assert text_of(example, example.path_rows - 1) == request.prompt_ids + answer[:-1]
        assert example.accepted[: example.path_rows].all()
        assert (example.parents < np.arange(len(example.parents))).all()
        assert_true_rows(model, example, random.Random(0).sample(range(len(example.tokens)), 25))
    engine.recorder = None
    engine.flush()
    assert list(map(output_of, run_engine(engine, asked))) == answers


def test_an_answer_in_the_prompt_is_read_although_it_is_cached(recording_engine, model):
    engine, text = recording_engine(lambda _: 37), random_tokens(random.Random(1), 200)
    for _ in range(2):
        [frames] = run_engine(engine, [GenerateRequest(prompt_ids=text, max_tokens=0)])
        [example] = taken(engine)
        assert (example.prompt_ids.tolist(), example.tokens.tolist()) == (text[:37], text[37:])
        assert_true_rows(model, example, [0, 26, 27, 91, 162])
    assert frames[0].cached_tokens == 32


def test_nothing_of_a_private_prompt_is_kept(recording_engine):
    prompt = [*range(10, 100), *range(10, 20)]  # The prompt source drafts 20, 21, 22 and so on after this.
    request = GenerateRequest(prompt_ids=prompt, max_tokens=3, sampling=Sampling(temperature=0))
    for keeps_prompt in True, False:
        [frames] = run_engine(engine := recording_engine(keeps_prompt=keeps_prompt), [request])
        [example] = taken(engine)
        assert SOURCES.index("prompt") in frames[0].drafted
        assert ({20, 21, 22} & {*example.tokens.tolist()} != set()) == keeps_prompt
        assert len(example.prompt_ids) == len(prompt) * keeps_prompt


def test_a_long_answer_comes_in_several_examples(recording_engine, model, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_EXAMPLE_ROWS", 50)
    engine, [request] = recording_engine(), requests(1, max_tokens=120)
    [frames] = run_engine(engine, [request])
    examples = taken(engine)
    assert 50 <= max(len(example.tokens) for example in examples) < 75
    assert [token for each in examples for token in each.tokens[each.accepted]] == output_of(frames)[:-1]
    assert_true_rows(model, examples[1], range(len(examples[1].tokens)))


def test_examples_that_nobody_takes_are_bounded(recording_engine):
    run_engine(engine := recording_engine(max_bytes=40_000), requests(6))
    assert 20_000 < sum(example.states.nbytes for example in taken(engine)) < 50_000
    run_engine(engine, requests(1))
    assert taken(engine)


def test_a_device_that_samples_gives_its_likeliest_tokens(recording_engine):
    engine, [request] = recording_engine(), requests(1)
    runner = engine.runner

    def sample_on_device(batch, _):
        output = runner.run(batch)
        ids = np.argsort(-output.logits, kind="stable")[:, :8].astype(np.int32)
        top = np.take_along_axis(output.logits, ids, 1)
        ids[:, -1], top[:, -1] = runner.vocab_size, -np.inf  # A rank past the finite logits.
        return StepOutput([DeviceSamples(ids[:, 0].tolist(), ids, top)], output.read_hidden)

    engine.runner = patched(runner, run=sample_on_device)
    [frames] = run_engine(engine, [request])
    [example] = taken(engine)
    assert example.top_ids[example.accepted, 0].tolist() == output_of(frames)[1:]
    assert example.top_ids.max() < runner.vocab_size
    assert np.exp(example.top_logprobs).sum(1) == pytest.approx(1, abs=1e-5)
