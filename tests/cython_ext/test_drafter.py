import random

import pytest

from draftmesh.cython_ext.draft.drafter import MAX_NODES, Drafter
from draftmesh.cython_ext.draft.source_names import SOURCES
from draftmesh.errors import DraftmeshError
from tests.cython_ext.drafting_reference import ReferenceBlend, build_corpus, ids, random_text

PASSAGE = list(range(100, 140))


def paths_of(draft):
    """Each node's path from the root, after checking what every draft promises."""
    paths = []
    for index, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True)):
        assert -1 <= parent < index
        paths.append([*(paths[parent] if parent >= 0 else []), token])
    assert len(set(map(tuple, paths))) == len(paths)
    assert draft.scores == sorted(draft.scores, reverse=True)
    return paths


def finish(drafter, output, scope=""):
    session = drafter.open(ids([1]), scope=scope)
    session.extend(ids(output))
    session.close()


@pytest.mark.parametrize("learn", [False, True])
@pytest.mark.parametrize("alphabet", [2, 6, 40])
def test_trees_agree_with_the_reference(tmp_path, alphabet, learn):
    rng = random.Random(alphabet)
    corpora = [[random_text(rng, 60, alphabet) for _ in range(3)] for _ in range(2)]
    loaded = [build_corpus(tmp_path, documents) for documents in corpora]
    drafter, reference = Drafter(learn=learn, history_depth=5), ReferenceBlend(corpora, depth=5)
    for prompt_length in (0, 40, 7, 25):
        text = random_text(rng, prompt_length, alphabet)
        session = drafter.open(ids(text), corpora=loaded)
        for _ in range(6):
            max_nodes, max_depth = rng.choice([1, 4, 16, 40]), rng.choice([1, 3, 255])
            draft = session.propose(max_nodes, max_depth=max_depth)
            assert draft.scores == pytest.approx(reference.best_scores(text, max_nodes, max_depth), rel=1e-9)
            for path, parent, source, score in zip(
                paths_of(draft), draft.parents, draft.sources, draft.scores, strict=True
            ):
                parts = reference.children(text, path[:-1])[path[-1]]
                assert score == pytest.approx(sum(parts) * (draft.scores[parent] if parent >= 0 else 1), rel=1e-9)
                assert parts[source] == pytest.approx(max(parts))
            emitted = random_text(rng, rng.randint(1, 8), alphabet, [text, *corpora[0], *reference.outputs])
            session.extend(ids(emitted))
            for token in emitted:
                if learn:
                    reference.learn(text, token)
                text.append(token)
        session.close()
        reference.finish(text, prompt_length)


@pytest.mark.parametrize("source", ["prompt", "history", "corpus"])
def test_a_known_passage_is_drafted_and_credited_to_its_source(tmp_path, source):
    drafter = Drafter()
    if source == "history":
        finish(drafter, PASSAGE)
    corpora = [build_corpus(tmp_path, [PASSAGE])] if source == "corpus" else []
    draft = drafter.open(ids([*PASSAGE * (source == "prompt"), *PASSAGE[:20]]), corpora=corpora).propose(16)
    assert paths_of(draft)[-1] == PASSAGE[20:36]
    assert {SOURCES[number] for number in draft.sources} == {source}


def test_limits_cut_the_same_tree():
    session = Drafter().open(ids(random_text(random.Random(0), 500, 20)))
    whole = session.propose(MAX_NODES)
    assert len(paths_of(whole)) == MAX_NODES
    assert paths_of(session.propose(20)) == paths_of(whole)[:20]
    assert session.propose(MAX_NODES, min_score=0.02).scores == [score for score in whole.scores if score >= 0.02]
    assert session.propose(0).tokens == session.propose(8, max_depth=0).tokens == []


def test_history_stays_in_its_scope_and_goes_with_a_flush():
    drafter = Drafter()
    own, other = (drafter.open(ids([100, 101, 102]), scope=scope) for scope in "ab")
    finish(drafter, PASSAGE, "a")
    assert own.propose(1).tokens == [103]
    assert set(other.propose(64).tokens) == {100, 101, 102}
    drafter.flush()
    assert set(own.propose(64).tokens) == {100, 101, 102}


def test_what_is_learned_stays_in_its_scope_and_goes_with_a_flush():
    rng, drafter = random.Random(0), Drafter()
    prompt, output = ids(random_text(rng, 50, 9)), ids(random_text(rng, 200, 9))
    untaught = drafter.open(prompt).propose(8).scores
    drafter.open(prompt, scope="a").extend(output)  # It is never closed, so it leaves no history.
    taught = drafter.open(prompt, scope="a")
    assert taught.propose(8).scores != untaught
    assert drafter.open(prompt, scope="b").propose(8).scores == untaught
    drafter.flush()
    assert taught.propose(8).scores == untaught


def test_the_opening_of_an_output_is_found_from_the_end_of_its_prompt():
    drafter, template = Drafter(), [90, 91, 92, 93]
    session = drafter.open(ids([1, 2, *template]))
    session.extend(ids(PASSAGE))
    session.close()
    draft = drafter.open(ids([3, *template])).propose(MAX_NODES)
    assert draft.tokens[:2] == PASSAGE[:2]
    assert not {1, 2} & set(draft.tokens)


def test_swapping_corpora_finds_the_match_again(tmp_path):
    drafter, corpus = Drafter(learn=False), build_corpus(tmp_path, [PASSAGE])
    session = drafter.open(ids(PASSAGE[:5]), corpora=[build_corpus(tmp_path, [[1, 2, 3]])])
    session.extend(ids(PASSAGE[5:10]))
    session.set_corpora([corpus] * 40)
    assert session.propose(8).tokens == PASSAGE[10:18]
    assert session.propose(8).scores == drafter.open(ids(PASSAGE[:10]), corpora=[corpus] * 40).propose(8).scores
    session.set_corpora([])
    assert set(session.propose(8).tokens) <= set(PASSAGE[:10])


def test_open_sessions_draft_like_fresh_ones_through_evictions_and_flushes():
    rng = random.Random(0)
    drafter, running = Drafter(learn=False, history_nodes=200, history_depth=4), []
    for _ in range(1500):
        if len(running) < 6:
            scope = rng.choice("ab")
            running.append((drafter.open(ids([]), scope=scope), scope, []))
        session, scope, text = request = rng.choice(running)
        emitted = random_text(rng, 4, 8)
        session.extend(ids(emitted))
        text += emitted
        draft, fresh = session.propose(12), drafter.open(ids(text), scope=scope).propose(12)
        assert (paths_of(draft), draft.scores) == (paths_of(fresh), fresh.scores)
        if rng.random() < 0.2:
            running.remove(request)
            session.close()
        if rng.random() < 0.01:
            drafter.flush()


def test_a_long_run_of_one_token_is_drafted_as_a_chain():
    drafter = Drafter()
    finish(drafter, [7] * 20_000)
    assert paths_of(drafter.open(ids([7] * 20_000)).propose(MAX_NODES))[-1] == [7] * MAX_NODES


def test_misuse_is_refused_and_changes_nothing():
    drafter = Drafter()
    session = drafter.open(ids([1, 2, 1]))
    before = session.propose(8).scores
    for attempt, error, cause in [
        (lambda: drafter.open(ids([-1])), DraftmeshError, "negative"),
        (lambda: session.extend(ids([2, -5])), DraftmeshError, "negative"),
        (lambda: session.propose(MAX_NODES + 1), DraftmeshError, "0 to 255 nodes"),
        (lambda: session.set_corpora([None]), TypeError, "Corpus"),
    ]:
        with pytest.raises(error, match=cause):
            attempt()
    assert session.propose(8).scores == before
    session.close()
    session.close()
    with pytest.raises(RuntimeError, match="closed"):
        session.propose(8)
