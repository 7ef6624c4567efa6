"""Settings that shorten a run of the suite, and change nothing that a test checks."""

import gc
import os

import pytest

# The tests share few cores, on which the idle threads of OpenMP and OpenBLAS would spin while others have work.
_THREAD_SETTINGS = {
    "OMP_NUM_THREADS": "1",
    "OMP_WAIT_POLICY": "passive",
    "OPENBLAS_NUM_THREADS": "1",
    "OPENBLAS_THREAD_TIMEOUT": "4",
}


def pytest_configure():
    """xdist's processes and the services inherit these variables."""
    for name, value in _THREAD_SETTINGS.items():
        os.environ.setdefault(name, value)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The tests import a million objects that stay to the end, which the garbage collector would walk many times."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
