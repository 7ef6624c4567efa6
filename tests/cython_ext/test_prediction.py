import random

import pytest

from draftmesh.cython_ext.draft.drafter import Drafter
from draftmesh.cython_ext.draft.source_names import PREDICTED, SOURCES
from draftmesh.errors import DraftmeshError
from tests.cython_ext.drafting_reference import build_corpus, ids, random_text
from tests.cython_ext.test_drafter import PASSAGE, paths_of

POLICIES = ["blend", "recency", "frequency"]
PROMPT = random_text(random.Random(0), 200, 50)
FILE = random_text(random.Random(1), 600, 50)
NEW = list(range(900, 905))


def steps_for(output, prediction, policy="blend"):
    session, done, steps = Drafter(policy=policy).open(ids(PROMPT), prediction=ids(prediction)), 0, 0
    while done < len(output):
        matching = [path for path in paths_of(session.propose(31)) if path == output[done : done + len(path)]]
        kept = output[done : done + max(map(len, matching), default=0) + 1]
        session.extend(ids(kept))
        done, steps = done + len(kept), steps + 1
    return steps


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("output", "new_tokens"),
    [
        pytest.param(NEW + FILE, 5, id="preamble"),
        pytest.param(FILE[:300] + NEW + FILE[300:], 5, id="insertion"),
        pytest.param(FILE[:300] + FILE[320:], 0, id="deletion"),
        pytest.param(FILE[:300] + NEW + FILE[302:], 5, id="substitution"),
        pytest.param(FILE[:500] + FILE[400:500], 0, id="jump back"),
    ],
)
def test_an_edit_costs_its_new_tokens_and_a_few_steps(policy, output, new_tokens):
    assert steps_for(output, FILE, policy) <= steps_for(FILE, FILE, policy) + new_tokens + 4
    assert steps_for(FILE, FILE, policy) < steps_for(FILE, [], policy) / 8


def test_the_place_is_kept_among_lines_that_repeat():
    lines = [[*PASSAGE, 500 + number] for number in range(8)]
    session = Drafter().open(ids(PROMPT), prediction=ids(token for line in lines for token in line))
    for line in lines:
        session.extend(ids([*line[:5], 999, *line[6:-1]]))
        draft = session.propose(8)
        nodes = zip(draft.tokens, draft.parents, draft.sources, strict=True)
        assert [token for token, parent, source in nodes if parent < 0 and source & PREDICTED] == line[-1:]
        session.extend(ids(line[-1:]))


def test_scores_climb_along_a_run():
    session = Drafter().open(ids(PROMPT), prediction=ids(FILE))
    assert paths_of(session.propose(1)) == [FILE[:1]]
    session.extend(ids(FILE[:16]))
    draft = session.propose(16)
    assert draft.tokens == FILE[16:32]
    assert draft.scores[-1] > 0.5


@pytest.mark.parametrize("policy", POLICIES)
def test_a_node_is_marked_whichever_source_gets_the_credit(tmp_path, policy):
    corpora = [build_corpus(tmp_path, [PASSAGE])]
    session = Drafter(policy=policy).open(ids(PASSAGE[:30]), corpora=corpora, prediction=ids(PASSAGE[30:32]))
    draft = session.propose(6)
    assert draft.tokens == PASSAGE[30:36]
    assert [bool(source & PREDICTED) for source in draft.sources[:2] + draft.sources[-1:]] == [True, True, False]
    assert SOURCES[draft.sources[-1]] == "corpus"
    alone = Drafter(policy=policy).open(ids([]), prediction=ids([7])).propose(1)
    assert alone.sources == [SOURCES.index("prediction") | PREDICTED]


def test_swapping_corpora_keeps_the_place():
    session = Drafter().open(ids([]), prediction=ids(FILE))
    session.extend(ids(FILE[:400]))
    session.set_corpora([])
    assert session.propose(8).tokens == FILE[400:408]


@pytest.mark.parametrize("policy", POLICIES)
def test_any_output_gives_sound_trees(policy):
    rng = random.Random(0)
    for size in (0, 1, 2, 30, 2000):
        prediction = random_text(rng, size, 3)
        session = Drafter(policy=policy).open(ids([]), prediction=ids(prediction))
        for _ in range(50):
            session.extend(ids(random_text(rng, 5, 4, [prediction])))
            assert {token for path in paths_of(session.propose(32)) for token in path} <= {0, 1, 2, 3}


def test_a_negative_id_is_refused():
    with pytest.raises(DraftmeshError, match="negative"):
        Drafter().open(ids([1]), prediction=ids([-1]))
