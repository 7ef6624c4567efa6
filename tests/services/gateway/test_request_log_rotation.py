"""`--request-log` follows its path while the gateway runs."""

import json
import os
import stat

import pytest
from structlog.testing import capture_logs
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from draftmesh.services.gateway.request_log import Decoding, LogFile, RequestLog


@pytest.fixture
def path(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs/requests.jsonl"


@pytest.fixture
def write(path):
    log = RequestLog(LogFile(str(path)), "model", Tokenizer(WordLevel({"a": 0}, "a")), frozenset())

    async def write(tenant):
        async with log.writing():
            log.add(tenant, [0], [0], Decoding(0.5, 1, "worker"), salted=False)

    return write


def tenants(path):
    return [json.loads(line)["tenant"] for line in path.read_text().splitlines()]


def move(path):
    path.rename(path.with_suffix(".1"))


def move_and_create(path):
    move(path)
    path.touch(0o644)


def truncate(path):
    os.truncate(path, 0)


@pytest.mark.parametrize("rotate", [move, move_and_create, os.unlink, truncate])
async def test_the_next_answer_starts_a_new_private_file(path, write, rotate):
    await write("before")
    rotate(path)
    await write("after")
    assert tenants(path) == ["after"]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert [tenants(old) for old in path.parent.glob("*.1")] == [["before"]] * (rotate in (move, move_and_create))


async def test_answers_go_to_the_moved_file_until_a_new_one_can_be_made(path, write):
    moved = path.parent.rename(path.parent.with_name("old"))
    with capture_logs() as lines:
        await write("meanwhile")
    assert "Cannot write the request log" in lines[0]["cause"]
    path.parent.mkdir()
    await write("after")
    assert (tenants(moved / path.name), tenants(path)) == (["meanwhile"], ["after"])
