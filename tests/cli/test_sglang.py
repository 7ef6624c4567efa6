import pytest

from draftmesh.cli.main import app
from draftmesh.cli.sglang import NO_FLAGS
from draftmesh.errors import DraftmeshError
from draftmesh.shared.settings import checked


def settings_for(flags):
    arguments = ["up", "--model-path", "m", *flags.replace("@", "--speculative-").split()]
    parsed = app.parse_args(arguments, exit_on_error=False)[1].arguments
    return checked(parsed.get("sglang", NO_FLAGS).applied_to(parsed["settings"]))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("@algorithm NGRAM @num-draft-tokens 17", {"model": "m", "policy": "blend", "draft_tokens": 16}),
        ("@num-draft-tokens 1", {"draft_tokens": 0}),
        ("@ngram-external-corpus-path c.jsonl", {"policy": "blend"}),
        ("@ngram-match-type PROB", {"policy": "frequency", "draft_tokens": 11, "history_depth": 18}),
        ("@ngram-external-sam-budget 20 --draft-tokens 20", {"policy": "recency", "corpus_nodes": 20}),
        ("@ngram-min-bfs-breadth 2 @ngram-max-bfs-breadth 3", {"min_breadth": 2, "max_breadth": 3}),
        ("@ngram-max-trie-depth 5 @ngram-capacity 9000", {"history_depth": 5, "history_nodes": 9000}),
        ("@ngram-external-corpus-max-tokens 77", {"max_total_corpus_tokens": 77}),
    ],
)
def test_flags_become_our_settings(flags, expected):
    settings = settings_for(flags)
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("@ngram-external-sam-budget 12", "from 0 to 11"),
        ("@ngram-match-type BFS @ngram-external-corpus-path c.jsonl", "from 1 to 11 .* not 0"),
        ("@ngram-max-trie-depth 1", "max-trie-depth must be at least 2"),
        ("@ngram-min-bfs-breadth 11", "breadth"),
        ("@ngram-capacity 0", "capacity must be at least 1"),
    ],
)
def test_what_sglang_refuses_is_refused(flags, cause):
    with pytest.raises(DraftmeshError, match=cause):
        settings_for(flags)
