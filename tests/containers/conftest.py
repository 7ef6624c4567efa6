"""`make test-containers` runs the files check_*.py, which `make test` does not collect."""

import os

import pytest

from tests.containers.engine import NAME, build_stand_ins, docker


@pytest.fixture(scope="session", autouse=True)
def images():
    """Without an image of ours, the first `up` has to build one, as in a fresh clone."""
    previous_mask = os.umask(0o022)  # The containers' users must be able to read the files that the tests mount.
    build_stand_ins()
    docker("rmi", "--force", f"{NAME}:service", f"{NAME}:worker", check=False)
    yield
    os.umask(previous_mask)
