import numpy as np
import pytest

from draftmesh.cython_ext.draft.drafter import Drafter
from draftmesh.cython_ext.draft.source_names import SOURCES
from tests.cython_ext.drafting_reference import ids

RECYCLED = SOURCES.index("recycled")


def peaked(*tokens):
    logits = np.zeros((len(tokens), 100), np.float32)
    logits[range(len(tokens)), tokens] = 30
    return logits


def recycle(drafter, prompt, *verified, scope=""):
    session = drafter.open(ids(prompt), scope=scope)
    session.recycle(*verified)
    session.close()


def guesses(drafter, prompt, scope=""):
    draft = drafter.open(ids(prompt), scope=scope).propose(32, max_depth=1)
    return {draft.tokens[node]: draft.scores[node] for node, source in enumerate(draft.sources) if source == RECYCLED}


@pytest.mark.parametrize("vocab", [3, 64, 65, 1000, 49152])
def test_a_row_gives_the_softmax_of_its_eight_best(vocab):
    drafter, padded = Drafter(), np.random.default_rng(vocab).normal(size=(1, vocab + 5)).astype(np.float32)
    padded[0, vocab - 1 :] = 4
    recycle(drafter, [60_000], [], [], padded[:, :vocab])
    best, found = np.argsort(-padded[0, :vocab])[:8], guesses(drafter, [60_000])
    assert set(found) == set(best)
    shares, expected = np.array([found[token] for token in best]), np.exp(padded[0, best])
    assert shares / shares.sum() == pytest.approx(expected / expected.sum(), abs=0.005)


def test_listed_logits_stand_for_their_row():
    whole, listed, row = Drafter(), Drafter(), np.random.default_rng(0).normal(size=(1, 1000)).astype(np.float32)
    best = np.argsort(-row)[:, :8].astype(np.int32)
    recycle(whole, [1], [], [], row)
    recycle(listed, [1], [], [], row[0, best], best)
    assert guesses(listed, [1]) == guesses(whole, [1]) != {}
    with pytest.raises(ValueError, match="shape"):
        recycle(listed, [1], [], [], row, best)


def test_rejected_nodes_teach_their_own_contexts():
    drafter = Drafter()
    recycle(drafter, [1], [2, 3, 4, 4], [-1, -1, 0, 1], peaked(50, 51, 52, 53, 54))
    for context, token in [([1], 50), ([9, 2], 51), ([1, 3], 52), ([2, 4], 53), ([3, 4], 54)]:
        assert next(iter(guesses(drafter, context))) == token
    assert set(guesses(drafter, [9, 4])) == {53, 54}


def test_guesses_stay_in_their_scope_and_go_with_a_flush():
    drafter = Drafter()
    recycle(drafter, [1], [], [], peaked(50), scope="a")
    assert (set(guesses(drafter, [1], "a")), guesses(drafter, [1], "b")) == ({50}, {})
    drafter.flush()
    assert not guesses(drafter, [1], "a")


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_row_without_finite_logits_is_ignored(value):
    drafter = Drafter()
    recycle(drafter, [1], [], [], np.full((1, 100), value, np.float32))
    assert not guesses(drafter, [1])


@pytest.mark.parametrize(
    ("parents", "logits", "cause"),
    [([-1], peaked(1), "a row for"), ([0], peaked(1, 2), "parent"), ([-1], peaked(1, 2)[:, ::2], "contiguous")],
)
def test_logits_that_do_not_fit_the_tree_are_refused(parents, logits, cause):
    with pytest.raises(ValueError, match=cause):
        Drafter().open(ids([1])).recycle([5], parents, logits)


def test_the_mixture_is_not_trained_on_the_logits_that_the_tokens_came_from():
    """The tokens are random, so recycled logits foresee none of them, and must lose weight."""
    rng, drafter = np.random.default_rng(0), Drafter()
    session, before = drafter.open(ids([0])), drafter.mixture("").weights[RECYCLED][0]
    for token in rng.integers(0, 200, 1000).tolist():
        session.recycle([], [], 30 * np.eye(1, 200, token, np.float32))
        session.extend(ids([token]))
    assert drafter.mixture("").weights[RECYCLED][0] < before
