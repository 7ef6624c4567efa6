"""The unit, as systemd's own tool reads it, and its command beside a socket such as systemd listens on."""

import asyncio
import re
import shlex
import shutil
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from draftmesh.mesh.supervisor import longest_stop_s
from draftmesh.shared.settings import ListenSettings
from draftmesh.shared.systemd import notify
from tests.harness.calls import call, complete
from tests.harness.processes import Service, environment, until

UNIT = (Path(__file__).parents[2] / "deploy/systemd/draftmesh.service").read_text()
KEY = "hush-0123456789abcdef"

needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")


def values(name):
    return re.findall(rf"^{name}=(.*)$", UNIT, re.MULTILINE)


def analyze(*arguments):
    result = subprocess.run(["systemd-analyze", *map(str, arguments)], capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


@needs_systemd
@pytest.mark.parametrize("typo", ["", "x"])
def test_systemd_has_no_complaint(tmp_path, typo):
    """`verify` wants the program to exist, and only warns of a bad value, so its output counts too."""
    text = UNIT.replace("/opt/draftmesh/bin/draftmesh", sys.executable).replace("=mixed", "=mixed" + typo)
    (unit := tmp_path / "draftmesh.service").write_text(text)
    code, output = analyze("verify", unit)
    assert (code != 0 or "draftmesh.service" in output) == bool(typo), output


@needs_systemd
def test_the_filter_allows_the_system_calls_of_the_kernels():
    def calls(group):
        names = [line.strip() for line in analyze("syscall-filter", group)[1].splitlines()[1:]]
        return set(names).union(*(calls(name) for name in names if name.startswith("@")))

    [group] = values("SystemCallFilter")
    assert {"mbind", "get_mempolicy", "sched_setaffinity", "madvise", "futex", "flock"} <= calls(group)


def test_the_unit_waits_for_the_whole_drain():
    assert values("KillMode") == ["mixed"]
    assert float(*values("TimeoutStopSec")) > 2 * longest_stop_s(ListenSettings())


@pytest.mark.skipif(sys.platform != "linux", reason="needs abstract sockets")
def test_an_abstract_socket_is_reached_and_a_missing_one_does_no_harm(tmp_path, monkeypatch):
    monkeypatch.setenv("NOTIFY_SOCKET", f"@{tmp_path}")
    notify(STATUS="unheard")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(f"\0{tmp_path}")
        notify(READY=1)
        assert listener.recv(100, socket.MSG_DONTWAIT) == b"READY=1\n"


async def test_the_command_says_when_it_is_ready_and_when_it_stops(tiny_chat_model, tmp_path_factory, monkeypatch):
    root = tmp_path_factory.mktemp("unit")  # A socket's path must be short.

    def moved(text):
        return re.sub(r"%S|%C|/etc", lambda found: f"{root}/{found[0][1:]}", text)

    (etc := root / "etc/draftmesh").mkdir(parents=True)
    (root / "notes.txt").write_text("notes")
    (etc / "keys.txt").write_text(f"ann {KEY}\n")
    (etc / "config.toml").write_text(f'model = "{tiny_chat_model}"\nthreads = 1\ncorpus = ["{root}/notes.txt"]\n')
    variables = dict(moved(each).split("=") for each in values("Environment")) | {"NOTIFY_SOCKET": f"{root}/notify"}
    monkeypatch.setattr("tests.harness.processes.environment", partial(environment, **variables))
    _, *command = shlex.split(moved(*values("ExecStart")))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(variables["NOTIFY_SOCKET"])
        listener.setblocking(False)

        async def state():
            message = await asyncio.wait_for(asyncio.get_running_loop().sock_recv(listener, 4096), 120)
            return dict(line.split("=") for line in message.decode().splitlines())

        with Service(root, *command) as up:
            assert "READY" not in await state()
            assert await state() == {"READY": "1", "STATUS": f"Serving at {up.url}"}
            await complete(up, key=KEY)
            assert "lookup" in (await call(up, "GET", "/v1/stats", key=KEY))["saved_by_source"]
            (etc / "keys.txt").write_text(f"bob {KEY}2\n")
            await until(lambda: "keys reloaded (keys: 1, added: 1, revoked: 1)" in up.log(), "the keys to be read")
            await complete(up, status=401, key=KEY)
            up.process.terminate()
            assert (await state()).items() >= {("STOPPING", "1"), ("EXTEND_TIMEOUT_USEC", "80000000")}
            assert await up.exit_code() == 0
    assert "no tenant drafts from 'notes" in up.log()
    assert f"are kept in {root}/C/draftmesh," in up.log()
    assert "is not a setting" not in up.log()
