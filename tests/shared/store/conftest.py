import random

import pytest

from draftmesh.shared.store.redis import CHUNK_BYTES


@pytest.fixture
def snapshot(tmp_path):
    """Three chunks, the last one short. The store does not look inside."""
    path = tmp_path / "snapshot"
    path.write_bytes(random.Random(0).randbytes(2 * CHUNK_BYTES + 1000))
    return path
