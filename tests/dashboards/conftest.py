import shutil
import subprocess

import pytest


@pytest.fixture(scope="session")
def promtool():
    """Runs promtool, which must succeed."""
    for program in ("prometheus", "promtool"):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")

    def run(*arguments, stdin=""):
        result = subprocess.run(["promtool", *arguments], input=stdin, capture_output=True, text=True, timeout=60)
        assert result.returncode == 0, result.stdout + result.stderr

    return run
