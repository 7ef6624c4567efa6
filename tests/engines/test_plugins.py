"""The plug-ins without their engines. check_engines.py drives them through the engines' own classes."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from draftmesh import Corpus, DraftmeshError
from draftmesh.engines.folder import CorpusFolder
from draftmesh.engines.sglang import TreeDrafter
from draftmesh.engines.vllm import TESTED, Proposer

TEXT = list(range(100, 140))


def request(prompt, salt=None):
    return SimpleNamespace(origin_input_ids_unpadded=prompt, output_ids=[], extra_key=None, cache_salt=salt)


def paths_of(drafter, own, late=()):
    """What each row of SGLang's tree attends to."""
    drafter.requests, text = {"a": own}, [*own.origin_input_ids_unpadded, *own.output_ids, *late]
    tokens, mask = drafter.batch_get(["a"], [text[-18:]], [len(text)])
    return [tokens[row.astype(bool)].tolist() for row in mask.reshape(len(tokens), -1)]


@pytest.fixture
def drafter():
    return TreeDrafter(draft_token_num=5, max_bfs_breadth=4, external_corpus_max_tokens=100, capacity=1)


def test_sglang_drafts_from_the_whole_prompt_and_from_tokens_that_arrive_late(drafter):
    own = request([*TEXT, *range(200, 900), *TEXT[:9]])
    assert paths_of(drafter, own)[-1] == TEXT[8:13]
    assert paths_of(drafter, own, late=TEXT[9:12])[-1] == TEXT[11:16]
    own.output_ids += TEXT[9:12]
    assert paths_of(drafter, own, late=TEXT[12:14])[-1] == TEXT[13:18]
    drafter.vocab_size = TEXT[16]
    assert paths_of(drafter, own, late=TEXT[12:14])[-1] == [*TEXT[13:16], 0, 0]


@pytest.mark.parametrize("salt", ["a", "b"])
def test_sglang_shares_history_within_a_salt(drafter, salt):
    paths_of(drafter, request([1, 2], "a"), late=TEXT[:17])
    drafter.erase_match_state(["a"])
    assert (TEXT[5:8] in paths_of(drafter, request(TEXT[:6], salt))) == (salt == "a")


def test_sglangs_own_corpus_calls_work(drafter):
    own = request(TEXT[:6])
    drafter.commit_external_corpus_load(
        "c", drafter.load_external_corpus_named("c", [TEXT[:7], [TEXT[7], -(2**31), 7]])
    )
    assert drafter.list_external_corpora() == {"c": 9}
    assert TEXT[5:8] in paths_of(drafter, own)
    with pytest.raises(ValueError, match="91 are left"):
        drafter.load_external_corpus_named("d", [TEXT * 3])
    drafter.remove_external_corpus("c")
    assert TEXT[5:8] not in paths_of(drafter, own)


def test_a_folder_is_followed_and_a_bad_file_is_named(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("DRAFTMESH_CORPORA", str(tmp_path))
    (tmp_path / "bad.sam").write_text("text")
    folder = CorpusFolder(None, live=False)
    for size in (5, 9):
        Corpus.build([TEXT[:size]], tmp_path / "a.sam")
        folder.refresh()
        assert list(map(len, folder.current)) == [size]
    assert caplog.text.count("does not draft from") == 1


def proposer(monkeypatch, version=TESTED):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    monkeypatch.setitem(sys.modules, "vllm.tokenizers", SimpleNamespace(cached_tokenizer_from_config=lambda _: None))
    model = SimpleNamespace(max_model_len=64, get_vocab_size=lambda: 1000)
    return Proposer(SimpleNamespace(model_config=model, speculative_config=SimpleNamespace(num_speculative_tokens=3)))


def propose(proposer, *rows):
    """Each row is a text, and how many of its last tokens were just sampled."""
    table = np.array([text + [0] * (64 - len(text)) for text, _ in rows], np.int32)
    return proposer.propose([text[len(text) - new :] for text, new in rows], [len(text) for text, _ in rows], table)


@pytest.mark.parametrize("shares", [False, True])
def test_vllms_rows_may_move_and_share_history_only_on_request(monkeypatch, shares):
    monkeypatch.setenv("DRAFTMESH_SHARE_HISTORY", str(int(shares)))
    own, first, second = proposer(monkeypatch), [*TEXT[:20], *TEXT[:8]], list(range(200, 230))
    assert propose(own, (first, 1), (second[:2], 1), ([5], 0))[::2] == [TEXT[8:11], []]
    assert propose(own, (second, 28), (first + TEXT[8:11], 3))[1] == TEXT[11:14]
    assert propose(own, (TEXT + TEXT[:22], 1)) == [TEXT[22:23]]
    assert (propose(own, (second[:10], 1)) == [second[10:13]]) == shares


def test_an_untested_release_is_refused(monkeypatch):
    with pytest.raises(DraftmeshError, match=r"tested with vllm 0\.32\.0, and this is 0\.36\.0"):
        proposer(monkeypatch, "0.36.0")
