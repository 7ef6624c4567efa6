import socket
import sys

import pytest

from draftmesh.mesh.ports import reserved
from draftmesh.shared.service import listen
from tests.harness.processes import free_port


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a port be reserved")
def test_a_reserved_port_is_taken_but_its_service_can_listen_again_and_again():
    address = "127.0.0.1", free_port()
    with reserved([address]):
        for _ in range(2):
            with socket.socket() as other, pytest.raises(OSError, match="in use"):
                other.bind(address)
            listen(*address).close()
