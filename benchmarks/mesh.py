"""Starting a mesh for a benchmark."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from draftmesh.cli.lifeline import LIFELINE
from draftmesh.shared.service import listen

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def running_mesh(model: str, *flags: str, data_dir: str | None = None) -> Iterator[str]:
    """The URL of `draftmesh up` with an empty store by default. DRAFTMESH_* variables reach it as usual."""
    with listen("127.0.0.1", 0) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryFile("w+") as log:
        arguments = ["up", "--model", model, "--port", str(port), "--data-dir", data_dir or empty, *flags]
        with subprocess.Popen(
            [sys.executable, "-m", "draftmesh", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | {LIFELINE: "1"},
            text=True,
        ) as mesh:
            assert mesh.stdout
            try:
                if not any("curl" in line for line in mesh.stdout):
                    log.seek(0)
                    sys.exit(log.read())
                yield f"http://127.0.0.1:{port}"
            finally:
                mesh.terminate()
                mesh.wait()
