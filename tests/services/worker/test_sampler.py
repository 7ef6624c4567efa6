import itertools
import random

import numpy as np
import pytest
import torch
import transformers

from draftmesh.cython_ext.sampling.logits import finite_deviation, noise, noise_key
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.sampling.logprobs import logprobs_of
from draftmesh.services.worker.sampling.sampler import Sampler, choose
from draftmesh.shared.wire import GenerateRequest, Sampling
from draftmesh.transformers import TopNSigmaLogitsProcessor

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def floats(*values):
    return np.array(values, np.float32)


def sampler(prompt=(0,), output=(), seed=0, fields=None, **sampling):
    fields = {"prompt_ids": list(prompt), "output_ids": list(output), "max_tokens": 50_000} | (fields or {})
    return Sampler(GenerateRequest(seed=seed, sampling=Sampling(**sampling), **fields), frozenset({2}))


def sampled(logits, count, **sampling):
    own = sampler(**sampling)
    return [own.sample(logits) for _ in range(count)]


def transformers_scores(logits, history, settings):
    steps = [transformers.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty)]
    if settings.top_n_sigma > 0:
        steps.append(TopNSigmaLogitsProcessor(settings.top_n_sigma))
    steps.append(transformers.TemperatureLogitsWarper(settings.temperature))
    if settings.top_k > 0:
        steps.append(transformers.TopKLogitsWarper(settings.top_k))
    steps += [transformers.TopPLogitsWarper(settings.top_p), transformers.MinPLogitsWarper(settings.min_p)]
    return transformers.LogitsProcessorList(steps)(torch.tensor([history]), torch.tensor(logits)[None])[0].numpy()


def random_settings(rng, temperatures):
    choices = {
        "temperature": temperatures,
        "repetition_penalty": [1.0, 0.7, 1.5],
        "top_n_sigma": [0, 0, 1, 2.5],
        "top_k": [0, -1, 1, 5, 30, 10**9],
        "top_p": [1, 0.95, 0.6, 0.05],
        "min_p": [0, 0, 0.05, 0.5, 1],
    }
    return {name: rng.choice(values) for name, values in choices.items()}


def test_a_sample_is_the_argmax_of_noise_plus_the_scores_that_transformers_leaves():
    rng, numbers = random.Random(0), np.random.default_rng(0)
    for seed in range(600):
        size = rng.choice([3, 64, 300, 1001])
        logits = numbers.normal(0, rng.choice([0.1, 3]), size).astype(np.float32)
        logits[1:][numbers.random(size - 1) < rng.choice([0, 0.5])] = -np.inf
        prompt, output = (rng.choices(range(size), k=20) for _ in range(2))
        settings, key = random_settings(rng, [0.01, 0.7, 1.0, 50.0]), noise_key(seed, 0, len(output))
        scores = transformers_scores(logits, prompt + output, Sampling(**settings))
        expected = (scores + [noise(key, token) for token in range(size)]).argmax()
        assert sampler(prompt, output, seed, **settings).sample(logits) == expected, settings


def test_the_tokens_that_can_be_sampled_are_those_that_transformers_keeps():
    rng, numbers = random.Random(1), np.random.default_rng(1)
    for _ in range(60):
        logits = numbers.normal(0, 1, 40).astype(np.float32)  # Even enough for every kept token to turn up.
        settings = Sampling(**random_settings(rng, [3.0, 8.0]) | {"repetition_penalty": 1.0})
        kept = np.flatnonzero(transformers_scores(logits, [0], settings) > -np.inf)
        assert {choose(logits, logits.argmax(), settings, noise_key(0, 0, n)) for n in range(1500)} == set(kept)


@pytest.mark.parametrize("varied", ["seed", "sample_index", "position"])
def test_samples_follow_the_distribution(varied):
    logits, samples = np.linspace(-4, 2, 21, dtype=np.float32), 40_000
    keys = [noise_key(**{"seed": 0, "sample_index": 0, "position": 0} | {varied: n}) for n in range(samples)]
    tokens = [choose(logits, 20, Sampling(), key) for key in keys]
    expected = samples * np.exp(logits) / np.exp(logits).sum()
    assert ((np.bincount(tokens, minlength=21) - expected) ** 2 / expected).sum() < 45.3  # chi-squared, 20 df, 0.1%


@pytest.mark.parametrize(("n", "kept"), [(0.1, {0}), (1.8, {0, 1}), (2, {0, 1, 2}), (1e308, {0, 1, 2, 3})])
def test_top_n_sigma_takes_the_population_deviation_of_finite_logits(n, kept):
    logits = floats(4, 3, 0, -1, -np.inf)
    assert finite_deviation(logits, 4) == pytest.approx(2.0616, abs=1e-4)
    assert set(sampled(logits, 200, temperature=100, top_n_sigma=n)) == kept
    scores = TopNSigmaLogitsProcessor(n)(None, torch.tensor(np.stack([logits, logits * 7 + 3])))
    assert [set(np.flatnonzero(row.isfinite())) for row in scores] == [kept, kept]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"temperature": 0}, {1}),
        ({"top_k": 2}, {1, 2, 3, 4}),
        ({"top_n_sigma": 1e-300}, {1, 2, 3, 4}),
        ({"min_p": 1}, {1, 2, 3, 4}),
        ({"top_k": 4, "top_p": 0.5}, {1, 2}),
        ({"top_k": 4, "top_p": 0.51}, {1, 2, 3}),
    ],
)
def test_ties(settings, kept):
    assert set(sampled(floats(0, 5, 5, 5, 5), 200, **settings)) == kept


def test_the_bias_comes_before_the_repetition_penalty_and_the_other_penalties_count_output_only():
    settings = {"logit_bias": {0: 3, 4: -100}, "repetition_penalty": 2, "frequency_penalty": 0.25}
    own = sampler([0, 3], [1, 1, 3], presence_penalty=1, **settings)
    assert own._adjusted(floats(-1, 4, 7, -2, 500)).tolist() == [1, 2 - 0.5 - 1, 7, -4 - 0.25 - 1, -np.inf]


def test_each_token_is_penalised_from_the_next_position_on_and_the_raw_logits_stay():
    logits = floats(3, 2.5, 0)
    assert sampled(logits, 7, temperature=0, frequency_penalty=1) == [0, 1, 0, 1, 0, 1, 0]
    assert logits.tolist() == [3, 2.5, 0]


def test_min_tokens_masks_the_end_and_stop_tokens_and_counts_resumed_output():
    fields = {"min_tokens": 3, "stop_token_ids": [1]}
    assert sampled(floats(0, 5, 9), 3, output=[0], temperature=0, fields=fields) == [0, 0, 2]


def test_extreme_settings_still_give_a_token_that_is_allowed():
    extremes = {
        "temperature": [0, 1e-5, 1e308],
        "repetition_penalty": [5e-324, 1e308],
        "top_n_sigma": [0, 5e-324, 1e308],
        "top_k": [0, 2**63],
        "top_p": [5e-324, 1 - 1e-16],
        "min_p": [0, 5e-324, 1],
    }
    for values in itertools.product(*extremes.values()):
        settings = dict(zip(extremes, values, strict=True))
        tokens = sampled(floats(-np.inf, -30, 0, 20, 40), 5, prompt=range(5), logit_bias={4: -100}, **settings)
        assert set(tokens) <= {1, 2, 3}, settings
    assert sampled(floats(20, 40, 90), 1, prompt=[0, 1], repetition_penalty=1e-300) == [1]
    assert sampled(floats(-40, -20), 1, prompt=[0, 1], repetition_penalty=1e300) == [1]
    assert set(sampled(floats(-np.inf, -30, 40), 50, temperature=1e300)) == {1, 2}


def test_banning_every_token_is_the_callers_mistake_and_nan_is_the_models():
    with pytest.raises(DraftmeshError, match="No token is left") as refusal:
        sampled(floats(0, 1, 2), 1, logit_bias={0: -100, 1: -100}, fields={"min_tokens": 1})
    with pytest.raises(DraftmeshError, match="not finite") as fault:
        sampled(floats(0, np.nan), 1, temperature=0)
    assert (refusal.value.status, fault.value.status) == (400, 500)


@pytest.mark.parametrize(("size", "count"), [(5, 20), (64, 0), (1001, 1), (49152, 20)])
def test_logprobs_are_the_log_softmax_with_ties_in_order_of_id(size, count):
    logits = np.random.default_rng(size).normal(0, 4, size).round().astype(np.float32)
    logits[1:3] = -np.inf, -1e6
    expected = torch.tensor(logits).double().log_softmax(0).clamp(min=-9999).numpy()
    for token in (0, 1, 2, int(logits.argmax())):
        result = logprobs_of(logits, token, count)
        assert result.top_ids == (-logits).argsort(kind="stable")[:count].tolist()
        assert [result.own, *result.top] == pytest.approx(expected[[token, *result.top_ids]], abs=1e-6)
    assert result.top[:1] == [result.own][:count]
