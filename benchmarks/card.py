"""Everything that needs a GPU, for a machine that has Python 3.12, torch, Triton and transformers, but no network.

python -m benchmarks.card prepare WORKLOADS   # elsewhere: fills build/card/, which travels with the checkout
python -m benchmarks.card run                 # there: builds, measures and tests, within nine minutes

It imports only the standard library, since `run` starts before anything is installed.

`run` needs Linux on x86-64, torch 2.11, Triton 3.6, transformers 5.17, a C compiler and about 50 GB on the GPU.
`--rehearse` runs a toy shape under Triton's interpreter, which in 3.6 needs a numpy older than 2.4, and serves on the
CPU.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[1]
KIT = ROOT / "build/card"
MOST_BYTES = 60_000_000
LIMIT_S = 530
# Serving, building and testing need these packages, beyond those that torch and transformers bring.
PACKAGES = (
    "aiohttp cyclopts cython llguidance ml-dtypes msgpack msgspec pathspec prometheus-client pytest pytest-timeout "
    "pytest-xdist pyzmq setuptools structlog uvloop xxhash"
)
WITHOUT_DEPENDENCIES = "gguf"
PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(17, 35)] + ["manylinux2014_x86_64"]
TESTS = (
    "tests/gpu -q --confcutdir tests/gpu -p tests.harness.gpu -p tests.harness.models -p no:cacheprovider --tb=short"
)


def prepare(workloads: Path, python_version: str) -> None:
    shutil.rmtree(KIT / "wheels", ignore_errors=True)
    download = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "--quiet",
        "--only-binary=:all:",
        f"--python-version={python_version}",
    ]
    download += [f"--dest={KIT / 'wheels'}", f"--constraint={ROOT / 'constraints.txt'}"]
    download += [f"--platform={platform}" for platform in PLATFORMS]
    subprocess.run([*download, *PACKAGES.split()], check=True)
    subprocess.run([*download, "--no-deps", WITHOUT_DEPENDENCIES], check=True)
    for wheel in KIT.glob("wheels/numpy-*"):  # The GPU machine has the numpy that its torch needs.
        wheel.unlink()
    subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", "tokenize", workloads, KIT / "recordings.msgpack"], check=True
    )
    size = sum(path.stat().st_size for path in KIT.rglob("*") if path.is_file())
    print(f"{KIT} has {size / 1e6:.1f} MB.")
    if size > MOST_BYTES:
        sys.exit(f"That is over {MOST_BYTES / 1e6:.0f} MB.")


def run(results: Path, *, rehearse: bool) -> None:
    """A step that fails or overruns does not stop the later ones, unless it is the build."""
    deadline_s, device = time.monotonic() + LIMIT_S, "cpu" if rehearse else "cuda"
    results.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, results.open("w", buffering=1) as report:
        site, source = Path(scratch, "site"), Path(scratch, "source")
        variables = os.environ | {"PYTHONPATH": str(site), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        variables |= {"TRITON_INTERPRET": "1"} if rehearse else {}

        def say(text: str) -> None:
            print(text, end="", flush=True)
            report.write(text)

        def step(title: str, leave_s: float, *arguments: object) -> bool:
            """Runs one module, and stops it in time to leave `leave_s` for the later steps."""
            started_s = time.monotonic()
            say(f"\n## {title}\n\n")
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
            command = [sys.executable, "-m", *map(str, arguments)]
            with subprocess.Popen(command, cwd=ROOT, env=variables, **options) as process:

                def end(how: signal.Signals = signal.SIGKILL) -> None:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, how)

                # An interrupt comes first, at which pytest prints the failures so far.
                left_s = deadline_s - leave_s - started_s
                timers = threading.Timer(left_s - 10, end, [signal.SIGINT]), threading.Timer(left_s, end)
                for timer in timers:
                    timer.start()
                try:
                    for line in process.stdout:
                        say(line)
                    process.wait()
                finally:
                    for timer in timers:
                        timer.cancel()
                    end()
            say(f"\nExit status {process.returncode} after {time.monotonic() - started_s:.0f} s.\n")
            return not process.returncode

        # The build runs on a copy, so that it leaves nothing in the checkout.
        shutil.copytree(ROOT / "src/draftmesh", source / "src/draftmesh", ignore=shutil.ignore_patterns("*.so"))
        for name in "pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE":
            shutil.copy(ROOT / name, source)
        install = "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", site
        if not (
            step("Wheels", 0, *install, *KIT.glob("wheels/*.whl"))
            and step("Build", 0, *install, "--no-build-isolation", source)
        ):
            sys.exit(1)
        tests = [] if rehearse else ["-m", "gpu"]
        passed = [
            step("Benchmark", 190, "benchmarks.gpu", KIT / "recordings.msgpack", "--device", device),
            step("Through HTTP", 120, "benchmarks.gpu_serving", "--device", device),
            step(
                "Tests",
                0,
                "pytest",
                *TESTS.split(),
                *tests,
                "--verbose",
                "--verbose",
                "--numprocesses",
                2 if rehearse else 4,
            ),
        ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    preparing = commands.add_parser("prepare")
    preparing.add_argument("workloads", type=Path)
    preparing.add_argument("--python-version", default="3.12", help="that of the machine which will run it")
    running = commands.add_parser("run")
    running.add_argument("--results", type=Path, default=ROOT / "build/card-results.md")
    running.add_argument("--rehearse", action="store_true", help="without a GPU, under Triton's interpreter")
    given = parser.parse_args()
    if given.command == "prepare":
        prepare(given.workloads, given.python_version)
    else:
        run(given.results, rehearse=given.rehearse)
