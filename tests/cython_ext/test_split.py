import itertools
import random
from fractions import Fraction

import pytest

from draftmesh.cython_ext.draft.drafter import Drafter
from draftmesh.errors import DraftmeshError
from draftmesh.shared.drafting import new_drafter
from draftmesh.shared.settings import DraftSettings
from tests.cython_ext.drafting_reference import ReferenceBlend, build_corpus, ids, occurrences, random_text
from tests.cython_ext.test_drafter import PASSAGE, finish, paths_of

DEPTH = 64  # Above every output's length, so that the trie holds whole outputs.


def followers(documents, context, policy):
    found = occurrences(documents, context)
    following = found[-1] if len(found) > len(context) else []
    last = {token: place for place, token in enumerate(following) if token is not None}
    order = sorted(last, key=lambda token: (policy == "frequency" and following.count(token), last[token]))
    return [(token, following.count(token)) for token in reversed(order)]


def walk(documents, match, policy, breadths, max_depth):
    """The paths that one match offers, in the order in which they are taken."""
    least, most = breadths
    queue = [(1.0, ())]
    while queue:
        priority, path = queue.pop(max(range(len(queue)), key=lambda place: queue[place][0]))
        if path:
            yield path
        steps = max(0, DEPTH - len(match)) - len(path)
        breadth = max(1, int(least + Fraction(most - least, DEPTH - 1) * steps)) if policy == "recency" else most
        best = followers(documents, [*match, *path], policy)[: breadth * (len(path) < max_depth)]
        for token, count in best:
            share = count / sum(count for _, count in best) if policy == "frequency" else 1
            queue.append((priority * share, (*path, token)))


def offered(side, text, *options):
    matches = []
    for documents in side:
        found = occurrences(documents, text)
        lengths = [n for n in range(1, len(found)) if n == len(found) - 1 or len(found[n]) > len(found[n + 1])]
        matches += [(length, documents) for length in lengths]
    for length, documents in sorted(matches, key=lambda match: -match[0]):
        yield from walk(documents, text[-length:], *options)


def reference_paths(own, corpora, text, max_nodes, share, *options):
    paths = set()
    for side, size in [(own, max_nodes - share), (corpora, max_nodes), (own, max_nodes)]:
        paths.update(itertools.takewhile(lambda _, size=size: len(paths) < size, offered(side, text, *options)))
    return paths


@pytest.mark.parametrize("policy", ["recency", "frequency"])
@pytest.mark.parametrize(("alphabet", "breadths", "share"), [(3, (1, 10), None), (8, (2, 3), 3), (40, (1, 12), 8)])
def test_trees_agree_with_the_reference(tmp_path, policy, alphabet, breadths, share):
    rng = random.Random(alphabet)
    corpora = [[random_text(rng, 80, alphabet) for _ in range(3)] for _ in range(2)]
    loaded = [build_corpus(tmp_path, documents) for documents in corpora]
    settings = DraftSettings(
        policy=policy,
        fixed_draft=True,
        corpus_nodes=share,
        min_breadth=breadths[0],
        max_breadth=breadths[1],
        history_depth=DEPTH,
    )
    drafter, blend = new_drafter(settings), ReferenceBlend(corpora, DEPTH)
    for prompt_length in (0, 40, 7, 25):
        text = random_text(rng, prompt_length, alphabet)
        session = drafter.open(ids(text), corpora=loaded)
        for _ in range(6):
            max_nodes, max_depth = rng.choice([1, 4, 16, 40]), rng.choice([1, 3, 255])
            draft = session.propose(max_nodes, max_depth=max_depth)
            paths, kept = paths_of(draft), max_nodes // 2 if share is None else share
            own = [[text], blend.outputs]
            expected = reference_paths(own, corpora, text, max_nodes, kept, policy, breadths, max_depth)
            assert set(map(tuple, paths)) == expected
            for path, parent, score in list(zip(paths, draft.parents, draft.scores, strict=True))[:6]:
                chance = sum(blend.children(text, path[:-1]).get(path[-1], [0.001]))
                assert score == pytest.approx(chance * (draft.scores[parent] if parent >= 0 else 1))
            likely = session.propose(max_nodes, max_depth=max_depth, min_score=0.05)
            assert likely.scores == [score for score in draft.scores if score >= 0.05]
            emitted = random_text(rng, rng.randint(1, 8), alphabet, [text, *corpora[0], *blend.outputs])
            session.extend(ids(emitted))
            text += emitted
        session.close()
        blend.finish(text, prompt_length)


@pytest.mark.parametrize("policy", ["recency", "frequency"])
def test_the_corpus_keeps_its_share_and_overlap_is_refilled(tmp_path, policy):
    drafter = Drafter(policy=policy, corpus_nodes=3)
    finish(drafter, PASSAGE)
    rival = build_corpus(tmp_path, [[PASSAGE[9], *range(200, 220)]])
    assert sorted(drafter.open(ids(PASSAGE[:10]), corpora=[rival]).propose(8).tokens) == [
        *PASSAGE[10:15],
        200,
        201,
        202,
    ]
    same = build_corpus(tmp_path, [PASSAGE])
    assert drafter.open(ids(PASSAGE[:10]), corpora=[same] * 9).propose(8).tokens == PASSAGE[10:18]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"min_breadth": 11}, "--min-breadth .* --max-breadth"),
        ({"corpus_nodes": 4}, "--corpus-nodes needs --policy"),
        ({"policy": "recency", "corpus_nodes": 33}, "--corpus-nodes .* --draft-tokens"),
        ({"history_nodes": 27}, "--history-nodes must be at least 28"),
    ],
)
def test_settings_that_conflict_are_refused_by_flag(fields, cause):
    with pytest.raises(DraftmeshError, match=cause):
        DraftSettings(**fields)
