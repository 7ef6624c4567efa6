"""Settings that shorten a run of the suite, and change nothing that a test checks."""

import gc
import os
import zlib

import pytest

# The tests share few cores, on which the idle threads of OpenMP and OpenBLAS would spin while others have work.
_THREAD_SETTINGS = {
    "OMP_NUM_THREADS": "1",
    "OMP_WAIT_POLICY": "passive",
    "OPENBLAS_NUM_THREADS": "1",
    "OPENBLAS_THREAD_TIMEOUT": "4",
}
# Each of these takes half a minute or more, so the other cores would idle if it came last.
_LONGEST_FILES = (
    "tests/manual/test_snippets.py",
    "tests/cython_ext/test_neon.py",
    "tests/drills/test_07_lost_worker.py",
    "tests/e2e/test_playground.py",
    "tests/gpu/test_compiled_kernels.py",
    "tests/e2e/test_gguf.py",
    "tests/e2e/test_several_models.py",
    "tests/e2e/test_corpora.py",
    "tests/gpu/test_self_check.py",
)


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the files that have most tests, which are quick.
    for name, value in _THREAD_SETTINGS.items():  # xdist's processes and the services inherit them.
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


def pytest_collection_modifyitems(config, items):
    """Under xdist the longest files come first. The others are mixed, so that tests that wait run beside busy ones."""

    def place(item):
        file = item.nodeid.partition("::")[0]
        return file not in _LONGEST_FILES, zlib.crc32(file.encode())

    if hasattr(config, "workerinput"):
        items.sort(key=place)
