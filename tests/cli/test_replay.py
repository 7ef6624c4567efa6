import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from draftmesh.cli import replay as command
from draftmesh.cli.main import app
from draftmesh.cython_ext.draft.drafter import Drafter
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.draft.step_cost import StepCost
from draftmesh.shared.settings import DraftSettings
from draftmesh.simulator.overlap import timelines
from draftmesh.simulator.replay import Request, replay
from draftmesh.simulator.request_log import Served
from draftmesh.simulator.under_load import replay_under_load

PROMPT, OUTPUT = list(range(10)), list(range(10, 180))


def words(ids):
    return " ".join(f"w{i}" for i in ids)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder with a tokenizer, a log of one request, and a corpus that holds all of it."""
    monkeypatch.chdir(tmp_path)
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(200)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    (tmp_path / "log.jsonl").write_text(json.dumps({"prompt": words(PROMPT), "output": words(OUTPUT)}))
    (tmp_path / "corpus.txt").write_text(words(PROMPT + OUTPUT))

    def run(*flags):
        app(["replay", "log.jsonl", "--model", ".", *flags], result_action="return_none")
        return capsys.readouterr().out

    return run


def test_a_step_keeps_the_matching_path_and_one_token():
    result = replay([Request([1, 2, 3, 4, 1], [2, 3, 9, 8])], Drafter(), 3)
    assert (result.tokens, result.steps, result.accepted) == (4, 2, {"prompt": 2})


def test_figures_with_and_without_the_corpus(run):
    result = json.loads(run("--corpus", "corpus.txt", "--json"))
    assert (result["tokens_per_step"], result["output_tokens"], result["corpus_tokens"]) == (17, 170, 180)
    runs = {(each["draft_tokens"], each["corpus"]): each for each in result["runs"]}
    assert set(runs) == {(budget, corpus) for budget in (4, 8, 16, 32, 64) for corpus in (False, True)}
    assert runs[16, True]["draft_us"] == result["draft_us"] > 0
    assert runs[4, True]["by_source"] == {"model": 1, "prompt": 0, "history": 0, "corpus": 4}
    assert runs[16, False]["tokens_per_step"] == 1
    assert all(sum(each["by_source"].values()) == pytest.approx(each["tokens_per_step"]) for each in runs.values())


def test_no_run_remembers_another_but_a_request_remembers_earlier_ones(run, tmp_path):
    (tmp_path / "log.jsonl").write_text(f"{json.dumps({'prompt': PROMPT, 'output': OUTPUT})}\n" * 2)
    assert {each["steps"] for each in json.loads(run("--json", "--limit", "1"))["runs"]} == {170}
    assert all(each["by_source"]["history"] > 0.5 for each in json.loads(run("--json"))["runs"])


@pytest.mark.parametrize("policy", ["recency", "frequency"])
def test_a_share_for_the_corpus_follows_the_budget(run, policy):
    result = json.loads(run("--corpus", "corpus.txt", "--policy", policy, "--corpus-nodes", "8", "--json"))
    assert result["policy"] == policy
    assert all(each["tokens_per_step"] > 0.45 * each["draft_tokens"] for each in result["runs"] if each["corpus"])


def test_no_budget_is_one_token_a_step(run):
    assert json.loads(run("--corpus", "corpus.txt", "--draft-tokens", "0", "--json"))["tokens_per_step"] == 1


def test_table_and_plot(run):
    table = run("--corpus", "corpus.txt", "--draft-tokens", "9", "--plot", "gain.svg")
    summary = "10.00 tokens per step with 9 draft tokens, against 1.00 without the corpus"
    assert summary in table
    assert ["9", "10.00", "1.00", "0.00", "0.00", "9.00"] in [line.split()[:6] for line in table.splitlines()]
    assert {summary, "with corpus", "without corpus", "9.00"} <= set(ElementTree.parse("gain.svg").getroot().itertext())


@pytest.mark.parametrize(
    ("flags", "sentence"),
    [
        (["--plot", "gain.txt"], r"\.png"),
        (["--plot", "missing/gain.png"], "no folder missing"),
        (["--plot", "gain.png"], r"draftmesh\[plot\]"),
        (["--corpus", "missing.txt"], "missing.txt"),
        (["--draft-tokens", "256"], "--draft-tokens"),
    ],
)
def test_bad_flags(run, monkeypatch, flags, sentence):
    monkeypatch.setattr(command, "find_spec", lambda name: None)
    with pytest.raises(DraftmeshError, match=sentence):
        run(*flags)


@pytest.mark.parametrize("content", ["", '{"prompt": "w1", "output": " "}'])
def test_a_log_without_output(run, tmp_path, content):
    (tmp_path / "log.jsonl").write_text(content)
    with pytest.raises(DraftmeshError, match="no request with an output"):
        run()


def test_it_needs_neither_torch_nor_matplotlib():
    code = "import sys, draftmesh.cli.replay; print({'torch', 'transformers', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_under_load_drafts_shrink_to_nothing_unless_rows_are_free(run, tmp_path):
    (tmp_path / "log.jsonl").write_text(f"{json.dumps({'prompt': PROMPT, 'output': OUTPUT[:40]})}\n" * 100)

    def tokens_per_step(*flags):
        return json.loads(run("--json", *flags))["tokens_per_step"]

    assert tokens_per_step() > 8
    assert tokens_per_step("--concurrency", "1") > 3
    assert tokens_per_step("--concurrency", "100") == 1
    assert tokens_per_step("--concurrency", "50", "--free-rows", "1000") > 1.5


def test_the_speed_up_follows_the_costs():
    def speedup(curve):
        log, cost = [Request(PROMPT + OUTPUT + PROMPT, OUTPUT[:161])], StepCost(curve, 0)
        settings = DraftSettings(draft_tokens=3)
        return replay_under_load(log, (), settings, 1, cost, max_rows=64, is_measured=True).decode_speedup

    assert speedup({1: 100, 4: 100}) == pytest.approx(4, rel=0.03)
    assert speedup({1: 100, 4: 200}) == pytest.approx(2, rel=0.03)
    assert speedup({1: 100, 4: 400}) == pytest.approx(1, rel=0.03)


def write_log(path, spans):
    """Forty equal tokens in each answer, so that all but the first can be drafted. A span of None is an old row."""
    row = {"time": 0, "tenant": None, "prompt": words(PROMPT), "output": words(OUTPUT[:40])}
    served = {"version": 2, "worker": "a", "steps": 32, "output_tokens": 40}
    rows = [row | (served | {"started": span[0], "time": span[1]} if span else {}) for span in spans]
    path.write_text("".join(json.dumps(each) + "\n" for each in rows))


def test_the_concurrency_comes_from_the_log(run, tmp_path):
    def load(spans, *flags):
        write_log(tmp_path / "log.jsonl", spans)
        result = json.loads(run("--json", *flags))
        assert result["tokens_per_step"] == result["load"]["tokens_per_step"]
        return result["load"]["concurrency"], result["tokens_per_step"]

    in_turn, together = [(1.8e9 + n, 1.8e9 + n + 0.9) for n in range(50)], [(1.8e9, 1.8e9 + 9)] * 50
    assert load(in_turn) == load(together, "--concurrency", "1")
    assert load(in_turn)[1] > 3
    assert load(together) == (50, 1)
    assert "about 50 in flight, by --free-rows: 1.00 tokens per step.\nThe log was served at 1.25" in run()
    assert load([None] * 25 + in_turn[:25])[0] == 1


def test_a_log_without_times_says_what_is_assumed(run, tmp_path, capsys):
    for spans, note in ([None] * 2, "assumes one at a time"), ([None, (1, 2)], "one at a time: 1."):
        write_log(tmp_path / "log.jsonl", spans)
        app(["replay", "log.jsonl", "--model", "."], result_action="return_none")
        assert note in capsys.readouterr().err


def test_a_start_is_measured_in_the_tokens_of_its_own_worker():
    spans = [("a", 5, 15), ("b", 6, 7), ("a", 0, 10), ("a", 99, 99), ("a", 100, 101)]
    served = [Served(started, ended, worker, 1, 1) for worker, started, ended in spans]
    first, second = timelines([Request([number], [0] * 10) for number in range(5)], served)
    assert [each.prompt_ids[0] for each in first.requests] == [2, 0, 3, 4]
    assert (first.tokens_before, first.tokens_times_batch) == ([0, 5, 20, 30], pytest.approx(50))
    assert second.tokens_before == [0]
