"""From the command to the first token, and the worker's peak memory: python -m benchmarks.starting MODEL.gguf

An untimed round first brings the file into the page cache.

With about 200 MB of KV pages, the worker peaks at 1,073 MB for SmolLM2-1.7B IQ3_XXS, a file of 680 MB, and at 1,005 MB
for IQ2_M, a file of 615 MB.
"""

import asyncio
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import cyclopts

from draftmesh.client.measure import connect
from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files import open_model
from draftmesh.shared.service import listen

PROMPT_TOKENS = 1024


@contextmanager
def running(command: list[str]) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    with listen("127.0.0.1", 0) as probe:
        port = probe.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, "--port", str(port)], **quiet) as server:
        try:
            yield server, f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


async def first_token(server: subprocess.Popen[bytes], url: str, prompt: str) -> None:
    while server.poll() is None:
        with suppress(DraftmeshError):
            async with connect(url, chat=False, max_tokens=1, temperature=0) as target:
                await target.sample(prompt)
                return
        await asyncio.sleep(0.05)
    sys.exit(f"{shlex.join(server.args)} ended before it answered.")


def worker_peak_bytes(up: subprocess.Popen[bytes]) -> int:
    children = Path(f"/proc/{up.pid}/task/{up.pid}/children").read_text().split()
    [worker] = (pid for pid in children if Path(f"/proc/{pid}/cmdline").read_bytes().endswith(b"worker\0"))
    return 1024 * int(Path(f"/proc/{worker}/status").read_text().partition("VmHWM:")[2].split()[0])


async def main(model: Path, *, peer: str | None = None, rounds: int = 5) -> None:
    """Parameters
    ----------
    peer
        The command line of another server on the same file. It is given --port.
    """
    with tempfile.TemporaryDirectory() as data_dir:
        ours = [sys.executable, "-m", "draftmesh", "up", "--model", str(model), "--data-dir", data_dir]
        commands = {"draftmesh": ours} | ({"peer": shlex.split(peer)} if peer else {})
        seconds: dict[str, list[float]] = {name: [] for name in commands}
        for _ in range(rounds + 1):
            for name, command in commands.items():
                started_s = time.perf_counter()
                with running(command) as (server, url):
                    await first_token(server, url, "Hello")
                    seconds[name].append(time.perf_counter() - started_s)
        for name, (_, *timed) in seconds.items():
            print(f"{name}: first token after {statistics.median(timed):.2f} s ({min(timed):.2f} to {max(timed):.2f})")
        with running(ours) as (server, url):
            await first_token(server, url, " a" * PROMPT_TOKENS)
            peak = worker_peak_bytes(server)
    file_bytes = sum(path.stat().st_size for path in open_model(str(model)).weight_paths)
    print(f"The worker has peaked at {peak / 1e6:.0f} MB. The file has {file_bytes / 1e6:.0f} MB.")


if __name__ == "__main__":
    cyclopts.run(main)
