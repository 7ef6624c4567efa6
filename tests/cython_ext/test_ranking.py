"""Drafts that follow a model's guesses and the sampler's noise."""

import random

import numpy as np
import pytest

from draftmesh.cython_ext.draft.drafter import Drafter
from draftmesh.cython_ext.draft.questions import Shape
from draftmesh.cython_ext.draft.source_names import SOURCES
from draftmesh.cython_ext.sampling.logits import noise, noise_key
from draftmesh.cython_ext.sampling.ranking import SamplerRanker
from draftmesh.services.worker.sampling.sampler import choose
from draftmesh.shared.wire import Sampling
from tests.cython_ext.drafting_reference import ids

DRAFT_MODEL, HEAD, HISTORY = map(SOURCES.index, ("draft_model", "head", "history"))
MODEL_LOG, REST_MODEL_LOG = 7, 12


def trusting():
    """Returns a drafter whose probabilities are a draft model's own."""
    drafter, weights = Drafter(learn=False), np.zeros((2, 4, 19))
    weights[:, 1, [MODEL_LOG, REST_MODEL_LOG]] = 1
    drafter.mixture("").pool_weights = weights.tolist()
    return drafter


def children(session, nodes=40):
    draft = session.propose(nodes, max_depth=1)
    return dict(zip(draft.tokens, draft.scores, strict=True))


def peaked(**chances):
    """Logits over 100 tokens, given as t7=0.5. The other tokens share the rest."""
    values = np.full(100, (1 - sum(chances.values())) / (100 - len(chances)))
    values[[int(name[1:]) for name in chances]] = list(chances.values())
    return np.log(values).astype(np.float32)


@pytest.mark.parametrize("size", [1, 5, 64, 1000, 5003])
@pytest.mark.parametrize("temperature", [0, 0.6, 1])
def test_a_guess_lists_the_best_tokens_under_the_noise_with_their_share_of_the_whole_row(size, temperature):
    rng, drafter = np.random.default_rng(size), trusting()
    for seed in range(10):
        logits = rng.normal(0, 3, size).astype(np.float32)
        tokens = rng.permutation(9000)[:size].astype(np.int32) if seed % 2 else np.arange(size)
        session = drafter.open(ids([]), ranker=SamplerRanker(temperature=temperature, seed=seed, sample_index=2))
        session.guess(DRAFT_MODEL, (), logits, tokens if seed % 2 else None)
        noisy = logits + temperature * np.array([noise(noise_key(seed, 2, 0), token) for token in tokens])
        best = np.argsort(-noisy)[:8]
        total = np.exp(noisy[best]).sum() + np.exp(np.delete(logits, best).astype(float)).sum()
        expected = dict(zip(tokens[best].tolist(), np.exp(noisy[best]) / total, strict=True))
        assert children(session) == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize(
    "filters", [{}, {"top_k": 3}, {"top_k": 40}, {"top_p": 0.5}, {"top_p": 0.9}, {"min_p": 0.1}, {"top_n_sigma": 1.0}]
)
def test_the_first_guess_from_the_served_models_logits_is_its_sample_at_any_depth(filters):
    rng, drafter, hits = np.random.default_rng(0), trusting(), 0
    for seed in range(100):
        logits = rng.normal(0, 2, 2000).astype(np.float32)
        session = drafter.open(ids([3000]), ranker=SamplerRanker(temperature=1.2, seed=seed, **filters))
        session.extend(ids([3001, 3002]))
        session.guess(DRAFT_MODEL, (), np.zeros(1, np.float32), ids([3003]))
        session.guess(DRAFT_MODEL, (3003,), logits)
        draft = session.propose(40, max_depth=2)
        sample = choose(logits, int(logits.argmax()), Sampling(temperature=1.2, **filters), noise_key(seed, 0, 3))
        hits += draft.tokens[draft.parents.index(0)] == sample
    assert hits >= 96  # The edge of a wide top-k or top-p is found only roughly.


@pytest.mark.parametrize("temperature", [0, 1e-3, 1, 1e30])
@pytest.mark.parametrize("logits", [[], [np.nan] * 70, [-np.inf] * 9, [np.inf, 0], [np.nan, 1, -np.inf], [3e38, -3e38]])
def test_logits_that_are_not_finite_spoil_neither_the_draft_nor_the_weights(logits, temperature):
    drafter = Drafter()
    session = drafter.open(ids([1, 2, 1, 0, 1]), ranker=SamplerRanker(temperature=temperature, top_k=20, top_p=0.9))
    session.guess(HEAD, (), np.array(logits, np.float32))
    found = children(session)
    assert 2 in found
    assert min(found) >= 0
    assert 0 < sum(found.values()) <= 1.001
    session.extend(ids([2]))
    assert np.isfinite(drafter.mixture("").pool_weights).all()


def test_text_is_ranked_with_the_samplers_noise():
    """Either of two tokens follows equally often, so without the noise half of the first guesses would be wrong."""
    rng, drafter, hits = random.Random(0), Drafter(learn=False), 0
    logits = np.array([-np.inf, 0, 0], np.float32)
    for seed in range(100):
        prompt = [token for _ in range(200) for token in (rng.randrange(10, 5000), 0, rng.choice([1, 2]))]
        session = drafter.open(ids([*prompt, 9, 0]), ranker=SamplerRanker(temperature=1, seed=seed))
        hits += session.propose(1).tokens == [choose(logits, 1, Sampling(), noise_key(seed, 0, 0))]
    assert hits > 75


def test_a_token_on_which_a_model_and_the_text_agree_is_likelier_than_either_says():
    session = Drafter().open(ids([5, 6, 9, 5, 7, 8, 5]), ranker=SamplerRanker())
    from_text = children(session)[7]
    session.guess(HEAD, (), peaked(t7=0.35, t20=0.35))
    pooled = children(session)
    assert pooled[7] > max(from_text, 0.35) > pooled[6]
    assert pooled[7] > 1.5 * pooled[20]


def test_a_scope_learns_which_model_to_trust_and_to_ask():
    rng, drafter = random.Random(0), Drafter()
    session = drafter.open(ids([0]), scope="a", ranker=SamplerRanker())
    for _ in range(600):
        right, wrong = rng.sample(range(100), 2)
        session.guess(HEAD, (), peaked(**{f"t{right}": 0.3}))
        session.guess(DRAFT_MODEL, (), peaked(**{f"t{wrong}": 0.7}))
        session.extend(ids([right]))
    for scope, best, asked in ("a", 1, HEAD), ("b", 2, DRAFT_MODEL):
        session = drafter.open(ids([0]), scope=scope, ranker=SamplerRanker())
        gains = {each: session.worth_asking(each, Shape.TREE, 8, 8, 6, 0.1, 0, 0)[0] for each in (HEAD, DRAFT_MODEL)}
        assert max(gains, key=gains.get) == asked
        session.guess(HEAD, (), peaked(t1=0.3))
        session.guess(DRAFT_MODEL, (), peaked(t2=0.7))
        assert session.propose(1).tokens == [best]


@pytest.mark.parametrize("shape", list(Shape))
def test_a_model_is_asked_only_where_its_shape_allows(shape):
    rng, widest = np.random.default_rng(0), 0
    for _ in range(30):
        session = Drafter().open(ids(rng.integers(0, 4, 30)), ranker=SamplerRanker())
        done = []
        while paths := session.worth_asking(HEAD, shape, 12, 3, 4, 0.02, 0, 0)[1]:
            widest, earlier = max(widest, len(paths)), list(done)
            for path in paths:
                parents = {Shape.CHAIN: done[-1:], Shape.LEVELS: earlier, Shape.TREE: done}[shape]
                assert path not in done
                assert path[:-1] in parents if done else path == ()
                done.append(path)
                session.guess(HEAD, path, rng.normal(0, 2, 6).astype(np.float32))
        assert max(map(len, done)) <= 2
    assert widest == (1 if shape == Shape.CHAIN else 4)


def test_a_request_drafts_from_a_siblings_output_as_it_grows_but_not_from_its_prompt():
    drafter, passage = Drafter(), list(range(100, 160))
    ahead, behind = drafter.open(ids([*range(50, 70), 1, 2, 3, 4])), drafter.open(ids([1, 2, 3, 4]))
    behind.set_siblings([ahead])
    ahead.extend(ids(passage[:4]))
    for place, token in enumerate(passage[:50]):
        draft = behind.propose(3)
        assert (draft.tokens, draft.sources) == (passage[place : place + 3], [HISTORY] * 3)
        ahead.extend(ids([passage[place + 4]]))
        behind.extend(ids([token]))
    behind.extend(ids([50, 51, 52]))
    assert 53 not in behind.propose(255).tokens
