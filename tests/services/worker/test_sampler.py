import numpy as np
import pytest

from draftmesh.cython_ext.sampling import finite_deviation, noise, noise_key
from draftmesh.services.worker.sampler import sample
from draftmesh.shared.errors import DraftmeshError
from draftmesh.shared.wire import GenerateRequest, Sampling


def request(seed=0, **sampling):
    return GenerateRequest(prompt_ids=[0], max_tokens=1, seed=seed, sampling=Sampling(**sampling))


def test_a_draw_is_the_argmax_of_logit_plus_noise():
    rng = np.random.default_rng(0)
    for seed in range(200):
        logits = rng.normal(0, rng.choice([0.1, 3]), 300).astype(np.float32)
        temperature, key = rng.choice([0.01, 1, 50]), noise_key(seed, 0, 7)
        scores = logits / temperature + [noise(key, token) for token in range(300)]
        assert sample(logits, request(seed, temperature=temperature), 7) == scores.argmax()


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_draws_follow_the_distribution(varied):
    logits, draws = np.linspace(-4, 2, 21, dtype=np.float32), 40_000
    tokens = [sample(logits, request(n if varied == "seed" else 0), n * (varied != "seed")) for n in range(draws)]
    expected = draws * np.exp(logits) / np.exp(logits).sum()
    assert ((np.bincount(tokens, minlength=21) - expected) ** 2 / expected).sum() < 45.3  # chi-squared, 20 df, 0.1%


@pytest.mark.parametrize(("n", "kept"), [(0.1, {0}), (1.8, {0, 1}), (2, {0, 1, 2}), (-1, {0, 1, 2, 3})])
def test_top_n_sigma_takes_the_population_deviation_of_finite_logits(n, kept):
    logits = np.array([4, 3, 0, -1, -np.inf], np.float32)
    assert finite_deviation(logits, 4) == pytest.approx(2.0616, abs=1e-4)
    assert {sample(logits, request(temperature=100, top_n_sigma=n), position) for position in range(200)} == kept


def test_greedy_takes_the_lowest_id_of_a_tie_and_refuses_nan():
    assert sample(np.array([0, 5, 5], np.float32), request(temperature=0), 0) == 1
    with pytest.raises(DraftmeshError, match="not finite"):
        sample(np.array([0, np.nan], np.float32), request(temperature=0), 0)
