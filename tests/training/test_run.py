"""`draftmesh train` on the tiny model."""

import asyncio
import json
import re
import shutil
import signal
import subprocess
import time

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.training import candidate
from draftmesh.services.worker.training.examples import read_examples
from draftmesh.shared.head_file import read_head
from draftmesh.shared.model_files import open_model
from draftmesh.shared.settings import StoreSettings
from draftmesh.shared.store import open_store
from draftmesh.shared.store.heads import TenantHeads
from draftmesh.training import run, schedule
from draftmesh.training.collecting import Counts
from draftmesh.training.settings import TrainSettings
from tests.harness.calls import call
from tests.harness.processes import DRAFTMESH, environment, run_command, until

TOKENS = 4000


def stored(data_dir):
    return [example for folder in data_dir.glob("training/*/*/run-*") for example in read_examples(folder)]


def write_log(path, count, topic):
    rows = (
        {"prompt": f"{topic} {number}", "output": f"About {topic}, {number} is next. " * 4} for number in range(count)
    )
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture
def train(tiny_chat_model, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "training_seconds", lambda files, rows: 1e-4 * rows)

    def train(*paths, model=tiny_chat_model, **settings):
        settings = TrainSettings(data_dir=str(tmp_path / "data"), served_model_name="tiny", threads=1, **settings)
        return run.Run(str(model), list(map(str, paths)), settings, time.monotonic()).finish()

    return train


def in_store(tmp_path, action, tenant=""):
    async def act():
        async with open_store(StoreSettings(data_dir=str(tmp_path / "data"))) as store:
            return await action(TenantHeads(store, "tiny", tenant))

    return asyncio.run(act())


async def test_ctrl_c_loses_no_example_and_the_head_reaches_a_server(start_cluster, tiny_chat_model, tmp_path):
    cluster = await start_cluster(ingest=True)
    (tmp_path / "prompts.txt").write_text("\n".join(f"Question {number}" for number in range(5000)))
    arguments = "train", tiny_chat_model, tmp_path / "prompts.txt", "--prompts", "--threads", 1
    arguments += "--data-dir", tmp_path, "--url", cluster.gateway.url
    command = [*DRAFTMESH, *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment()) as first:  # noqa: ASYNC220
        await until(lambda: sum(each.path_rows for each in stored(tmp_path)) > TOKENS, "some examples")
        first.send_signal(signal.SIGINT)
        assert "Stopped. The same command goes on from here." in first.communicate()[1]
    earlier = stored(tmp_path)
    assert len({example.id for example in earlier}) == len(earlier)

    second = await run_command(*arguments, "--tokens", TOKENS // 2)
    assert re.search(r"Collected 0 tokens in \d+ s, and had [\d,]+ from earlier runs", second.stderr), second.stderr
    assert re.search(r"Tokens a step, at 5 nodes: \d\.\d\d with the head, \d\.\d\d without", second.stdout)
    assert "Published the head for tiny." in second.stdout
    assert len((await call(cluster.gateway, "GET", "/v1/heads"))["data"]) == 1
    assert not stored(tmp_path)  # Deleting the server's head could not reach them.


def test_a_stopped_training_goes_on_and_only_a_better_head_is_published(train, tmp_path, monkeypatch):
    log, train_head, given = write_log(tmp_path / "log.jsonl", 200, "owls"), candidate.train_head, []

    def stopping_once(files, examples, **options):
        given.append([example.id for example in examples])
        if len(given) == 1:
            raise KeyboardInterrupt
        return train_head(files, examples, **options)

    monkeypatch.setattr(candidate, "train_head", stopping_once)
    with pytest.raises(KeyboardInterrupt):
        train(log, tokens=TOKENS, tenant="ann")
    with monkeypatch.context() as patch:
        patch.delattr(run, "load_engine")
        result = train(log, tokens=TOKENS, tenant="ann")
    assert given[0] == given[1]
    assert not {example.id for example in stored(tmp_path / "data") if example.held_out} & {*given[0]}
    assert TOKENS <= result.comparison.training_tokens < TOKENS + 500
    head = in_store(tmp_path, TenantHeads.list, "ann").own
    assert (head.hit_rate, in_store(tmp_path, TenantHeads.list).data) == (result.comparison.hit_rate, [])

    monkeypatch.setattr(candidate, "hit_rate", lambda *_: 0.5)
    other = train(write_log(tmp_path / "other.jsonl", 200, "bats"), tokens=TOKENS, tenant="ann")
    assert not {*given[2]} & {*given[0]}  # The examples of another input are not trained on.
    assert (other.published, in_store(tmp_path, TenantHeads.list, "ann").own) == (None, head)


def test_a_head_that_is_deleted_during_a_run_stays_deleted(train, tmp_path, monkeypatch):
    train_head = candidate.train_head

    def deleting(*arguments, **options):
        in_store(tmp_path, TenantHeads.delete)
        return train_head(*arguments, **options)

    monkeypatch.setattr(candidate, "train_head", deleting)
    with pytest.raises(DraftmeshError, match="deleted"):
        train(write_log(tmp_path / "log.jsonl", 200, "owls"), tokens=TOKENS)
    assert (in_store(tmp_path, TenantHeads.list).data, stored(tmp_path / "data")) == ([], [])


@pytest.mark.parametrize("has_template", [True, False])
def test_without_files_the_model_writes_its_own_prompts(train, tiny_chat_model, tmp_path, has_template):
    model = shutil.copytree(tiny_chat_model, tmp_path / "model")
    if not has_template:
        (model / "tokenizer_config.json").write_text("{}")
    result = train(model=model, tokens=TOKENS, output=tmp_path / "tiny.head")
    assert read_head(tmp_path / "tiny.head").record.training_tokens == result.comparison.training_tokens >= TOKENS
    assert result.tokens_per_step > result.tokens_per_step_without


def test_chats_are_rendered_with_the_given_template(train, tiny_chat_model, tmp_path):
    (tmp_path / "chat.jinja").write_text("{% for m in messages %}Heard {{ m.content }}{% endfor %} Said")
    log = write_log(tmp_path / "log.jsonl", 1, "owls")
    with pytest.raises(DraftmeshError, match="Give more text"):
        train(log, chat_template=str(tmp_path / "chat.jinja"))
    [example] = stored(tmp_path / "data")
    tokenizer = open_model(str(tiny_chat_model)).tokenizer(control_tokens=True)
    assert tokenizer.decode([*example.prompt_ids, *example.tokens]).startswith("Heard owls 0 Said")


def test_too_little_text_and_a_wrong_output_are_refused(train, tmp_path):
    log = write_log(tmp_path / "log.jsonl", 3, "owls")
    with pytest.raises(DraftmeshError, match=r"There are \d+ tokens to train on .* Give more text"):
        train(log)
    with pytest.raises(DraftmeshError, match="--output would overwrite a file that is not a head"):
        train(log, output=log)


@pytest.mark.parametrize(
    ("rate", "wanted", "ends_at_s"),
    [(100, None, 47), (1000, None, 8.5), (100, 2000, 20), (100, 10**9, 74), (10**6, 10**9, 1), (1, None, 74)],
)
def test_collecting_ends_when_the_rest_of_the_time_is_needed_for_training(monkeypatch, rate, wanted, ends_at_s):
    plan = schedule.Schedule(
        started_s=0, seconds=100, training_s_per_token=0.01, least_tokens=500, wanted_tokens=wanted, most_tokens=10**6
    )

    def has_ended(now_s):
        monkeypatch.setattr(schedule.time, "monotonic", lambda: now_s)
        return plan.collected_share(Counts(round(rate * now_s), 200), since_s=0) >= 1

    assert (has_ended(ends_at_s - 0.1), has_ended(ends_at_s + 0.1)) == (False, True)
