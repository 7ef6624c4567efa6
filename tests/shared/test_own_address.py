import socket

import pytest

from draftmesh.shared.own_address import current_url

LOST, OWN = "http://198.51.100.7:8001", "http://127.0.0.1:8001"


def unresolved(name):
    raise socket.gaierror


@pytest.mark.parametrize(
    ("bound_host", "before", "resolve", "after"),
    [
        ("0.0.0.0", LOST, lambda name: "127.0.0.1", OWN),
        ("0.0.0.0", LOST, unresolved, LOST),
        ("0.0.0.0", OWN, lambda name: "198.51.100.7", OWN),
        ("198.51.100.7", LOST, lambda name: "127.0.0.1", LOST),
    ],
)
def test_only_a_lost_address_is_replaced(monkeypatch, bound_host, before, resolve, after):
    monkeypatch.setattr(socket, "gethostbyname", resolve)
    assert current_url(bound_host, before) == after
