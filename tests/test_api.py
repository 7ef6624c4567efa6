import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import draftmesh
from draftmesh import Corpus, Drafter, DraftmeshError

DOC = (Path(__file__).parents[1] / "docs/guide/python-api.md").read_text(encoding="utf-8")
BAD_IDS = [[-1], [2**31], [2**70], [1.5], ["a"], "text", [[1, 2]], [None], 7, None, np.ones((2, 2), int)]


def python(code, **options):
    return subprocess.check_output([sys.executable, "-c", code], text=True, **options)


def tokenizer(*pieces):
    return SimpleNamespace(get_vocab=lambda: {piece: i for i, piece in enumerate(pieces)})


def test_the_documented_example_runs_without_torch(tmp_path):
    code, printed = re.findall(r"```\w+\n(.*?)```", DOC, re.DOTALL)
    assert python(code + "import sys; assert 'torch' not in sys.modules", cwd=tmp_path) == printed


def test_the_package_alone_loads_nothing():
    assert python("import sys, draftmesh; print([m for m in sys.modules if m.startswith('draftmesh.')])") == "[]\n"


def test_every_public_name_is_documented():
    assert sorted(re.findall(r"^## `(\w+)`", DOC, re.MULTILINE)) == draftmesh.__all__
    assert all(getattr(draftmesh, name).__name__ == name for name in draftmesh.__all__)


@pytest.mark.parametrize("kind", [list, tuple, iter, bytes, np.array])
def test_any_iterable_of_integers_will_do(kind):
    draft = Drafter().open(kind([5, 6, 7, 8, 5, 6])).propose(2)
    assert (draft.tokens, draft.parents, draft.sources) == ([7, 8], [-1, 0], ["prompt", "prompt"])
    assert 1 > draft.scores[0] > draft.scores[1] > 0


@pytest.mark.parametrize("ids", BAD_IDS, ids=repr)
def test_bad_ids_are_refused_and_change_nothing(tmp_path, ids):
    Corpus.build([[1, 2, 3]], tmp_path / "c")
    drafter = Drafter()
    session = drafter.open([5, 6, 7, 5])
    before = session.propose(4)
    for call in (
        drafter.open,
        session.extend,
        lambda ids: drafter.open([1], prediction=ids),
        lambda ids: Corpus.build([[4], ids], tmp_path / "c"),
    ):
        with pytest.raises(DraftmeshError, match=r"[Tt]oken id"):
            call(ids)
    assert session.propose(4) == before
    assert len(Corpus(tmp_path / "c")) == 3


def test_a_snapshot_is_tied_to_its_tokenizer(tmp_path):
    Corpus.build([[0, 1], [], [1]], tmp_path / "c", tokenizer=tokenizer("a", "b"))
    assert len(Corpus(tmp_path / "c", tokenizer=tokenizer("a", "b"))) == 3
    with pytest.raises(DraftmeshError, match="another tokenizer"):
        Corpus(tmp_path / "c", tokenizer=tokenizer("b", "a"))
    with pytest.raises(DraftmeshError, match="outside the vocabulary"):
        Corpus.build([[2]], tmp_path / "c", tokenizer=tokenizer("a", "b"))


def test_history_stays_in_its_scope():
    drafter = Drafter()
    with drafter.open([1], scope="a") as session:
        session.extend([7, 8, 9])
    assert 9 in drafter.open([7, 8], scope="a").propose(8).tokens
    assert 9 not in drafter.open([7, 8], scope="b").propose(8).tokens
    with pytest.raises(RuntimeError, match="closed"):
        session.propose(1)


def test_a_prediction_is_drafted():
    draft = Drafter().open([], prediction=[7, 8, 9]).propose(3)
    assert (draft.tokens, draft.sources) == ([7, 8, 9], ["prediction"] * 3)


def test_threads_may_share_a_drafter():
    drafter = Drafter()

    def drafts_only_its_own_tokens(first):
        own = range(first, first + 50)
        for _ in range(100):
            with drafter.open(own, scope=str(first)) as session:
                session.extend(own)
                if not set(session.propose(64).tokens) <= set(own):
                    return False
        return True

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(drafts_only_its_own_tokens, [0, 100, 200, 300]))


def test_branching_chains_and_a_batchs_shared_budget():
    drafter = Drafter()
    unsure = drafter.open([1, 2, 5, 1, 2, 5, 1, 3, 1, 4, 1])
    sure = drafter.open([*range(10, 40), *range(10, 25)])
    widest = [
        max(map(draft.parents.count, draft.parents))
        for draft in (unsure.propose(20, max_children=n) for n in (1, 2, None))
    ]
    assert widest[:2] == [1, 2]
    assert widest[2] > 2
    assert (unsure.chain(3), sure.chain(3), unsure.chain(3, min_score=0.99)) == ([2, 5, 1], [25, 26, 27], [])
    assert drafter.propose([unsure, sure], 4) == [unsure.propose(4), sure.propose(4)]
    assert [len(draft.tokens) for draft in drafter.propose([unsure, sure], 4, total_nodes=5)] == [1, 4]
