import os
import signal

import pytest

from draftmesh.shared.model_files import open_model

pytest.register_assert_rewrite("tests.harness")
pytest_plugins = [
    "tests.harness.clients",
    "tests.harness.cluster",
    "tests.harness.gpu",
    "tests.harness.kv_index",
    "tests.harness.mesh",
    "tests.harness.models",
    "tests.harness.redis",
    "tests.harness.speed",
    "tests.harness.store_drills",
]

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# A shell starts a background job with Ctrl-C ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def smollm():
    """The folder of the real model that the tests serve."""
    return open_model(SMOLLM, weights=True).path


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs everything that the tests need, so a skip there hides a fault."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr[-1]}"
    return report
