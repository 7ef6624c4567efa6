import random

import pytest

from draftmesh.cython_ext.draft.sources.history import History, HistoryTrie
from draftmesh.errors import DraftmeshError
from tests.cython_ext.drafting_reference import history_matches, ids, random_text

KEY_NODES = 4


@pytest.mark.parametrize("depth", [2, 5, 12])
@pytest.mark.parametrize("alphabet", [1, 3, 12, 60])
def test_each_scope_agrees_with_brute_force_on_its_own_outputs(alphabet, depth):
    rng = random.Random(alphabet * depth)
    trie = HistoryTrie(100_000, depth)
    outputs = {"": [], "a": [], "b": []}
    for _ in range(25):
        scope = rng.choice(list(outputs))
        outputs[scope].append(random_text(rng, rng.randint(1, 80), alphabet, outputs[scope]))
        History(trie, scope).add(ids(outputs[scope][-1]))
        for scope, written in outputs.items():
            for _ in range(3):
                context = random_text(rng, rng.randint(0, 30), alphabet, written)
                assert History(trie, scope).matches(ids(context)) == history_matches(written, context, depth)


def test_the_least_recently_used_output_is_evicted():
    history = History(HistoryTrie(KEY_NODES + 2 * 6, 3), "")  # An output of three tokens takes six nodes.
    for output in ([1, 2, 3], [4, 5, 6], [1, 2, 3], [7, 8, 9]):
        history.add(ids(output))
    assert history.matches(ids([1, 2]))[0] == (2, 2, 1, [(3, 2)])
    assert history.matches(ids([7, 8]))[0] == (2, 1, 1, [(9, 1)])
    assert [length for length, *_ in history.matches(ids([4, 5]))] == [0]


@pytest.mark.parametrize("capacity", [KEY_NODES + 8, 13, 40, 300])
@pytest.mark.parametrize("alphabet", [2, 5, 30])
def test_under_eviction_every_match_is_one_that_the_scope_wrote(capacity, alphabet):
    rng = random.Random(capacity)
    trie, depth = HistoryTrie(capacity, 4), 4
    written = {scope: set() for scope in "abc"}
    for _ in range(300):
        scope = rng.choice("abc")
        output = [3 * token + ord(scope) for token in random_text(rng, rng.randint(1, 25), alphabet)]
        History(trie, scope).add(ids(output))
        written[scope] |= {tuple(output[i : i + n]) for i in range(len(output)) for n in range(1, depth + 1)}
        assert trie.size <= capacity
        assert History(trie, scope).matches(ids([]))
        for scope, paths in written.items():
            context = [3 * token + ord(scope) for token in random_text(rng, 8, alphabet)]
            for length, total, distinct, listed in History(trie, scope).matches(ids(context)):
                suffix = context[len(context) - min(length, depth - 1) :]
                assert all((*suffix, token) in paths for token, _ in listed)
                assert sum(count for _, count in listed) <= total
                assert len(dict(listed)) == min(distinct, 8)


def test_scopes_live_under_the_node_cap():
    trie = HistoryTrie(100, 3)
    for number in range(5000):
        History(trie, str(number)).add(ids([number, number]))
    assert trie.size == 100
    assert History(trie, "0").matches(ids([0])) == []
    assert History(trie, "4999").matches(ids([4999]))[0] == (1, 2, 1, [(4999, 1)])


@pytest.mark.parametrize(("capacity", "depth"), [(100, 1), (1000, 257), (11, 4), (2**31, 4)])
def test_impossible_limits_are_refused(capacity, depth):
    with pytest.raises(DraftmeshError, match="The history"):
        HistoryTrie(capacity, depth)
