"""No test here opens a socket: reaching `listen` is what shows that a command was allowed."""

import pytest

from draftmesh.cli.main import app
from draftmesh.errors import DraftmeshError
from draftmesh.mesh import preparation
from draftmesh.mesh.settings import child_settings
from draftmesh.mesh.supervisor import environment
from draftmesh.shared import service

ADMIN_KEY = "admin-0123456789abcdef"


class Listening(Exception):
    pass


@pytest.fixture(autouse=True)
def no_sockets(monkeypatch):
    def listen(host, port):
        raise Listening

    monkeypatch.setattr(service, "listen", listen)
    monkeypatch.setattr(service, "_configure_logs", lambda: None)
    monkeypatch.setattr(preparation, "listen", listen)


@pytest.mark.parametrize("command", ["up", "gateway", "worker", "ingest-server"])
def test_listening_beyond_loopback_needs_keys_or_consent(command, monkeypatch):
    def run(host, outcome, match=None):
        with pytest.raises(outcome, match=match):
            app([command, "--model", "m", "--host", host])

    for host in ("127.0.0.1", "127.0.0.2", "::1", "localhost"):
        run(host, Listening)
    for host in ("0.0.0.0", "::", "", "0", "192.0.2.1", "localhost.example"):
        run(host, DraftmeshError, "--allow-unauthenticated")
    monkeypatch.setenv("DRAFTMESH_ADMIN_KEY", ADMIN_KEY)
    run("0.0.0.0", Listening if command in ("up", "gateway") else DraftmeshError)
    monkeypatch.delenv("DRAFTMESH_ADMIN_KEY")
    monkeypatch.setenv("DRAFTMESH_ALLOW_UNAUTHENTICATED", "true")
    run("0.0.0.0", Listening)


def test_of_the_children_of_up_only_the_gateway_learns_the_admin_key(monkeypatch):
    monkeypatch.setenv("DRAFTMESH_ADMIN_KEY", ADMIN_KEY)
    settings = app.parse_args(["up", "--model", "m"])[1].arguments["settings"]
    children = child_settings(settings, *range(1, 7))
    assert [command for command, own in children if ADMIN_KEY in environment(own).values()] == ["gateway"]
    assert ADMIN_KEY not in repr([settings, children])
