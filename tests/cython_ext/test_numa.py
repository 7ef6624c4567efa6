import mmap
import sys
from pathlib import Path

import numpy as np
import pytest

from draftmesh.cython_ext.cpu.program import interleave
from draftmesh.shared.cores import numa_nodes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def interleaved(memory):
    maps = Path("/proc/self/numa_maps")
    return maps.exists() and f"{memory.ctypes.data:x} interleave:" in maps.read_text()


def test_memory_is_interleaved_unless_the_system_refuses():
    """A container usually does refuse."""
    memory = np.frombuffer(mmap.mmap(-1, 1 << 20, flags=mmap.MAP_PRIVATE), np.uint8)
    assert not interleave(memory, [1023])
    assert not interleaved(memory)
    assert interleave(memory, numa_nodes()) == interleaved(memory)
