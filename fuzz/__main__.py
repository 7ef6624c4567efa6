"""Coverage-guided fuzzing under AddressSanitizer: python -m fuzz TARGET. See README.md."""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
INSTRUMENTED: dict[str, list[str]] = {
    "gguf_header": [],
    "kv_events": ["kv/events"],
    "snapshot": [
        *(f"draft/{name}" for name in ("blend", "fixed_budget", "drafter", "automaton")),
        *(f"draft/sources/{name}" for name in ("base", "corpus", "history", "recycled", "prompt_index")),
    ],
}
FLAGS = ["-shared", "-fPIC", "-O1", "-gline-tables-only", "-fno-strict-aliasing", "-fsanitize=address,fuzzer-no-link"]


def build(modules: list[str], site: Path) -> None:
    """Copies the built package into `site`, and compiles `modules` again there."""
    shutil.rmtree(site, ignore_errors=True)
    shutil.copytree(REPOSITORY / "src/draftmesh", site / "draftmesh", ignore=shutil.ignore_patterns("*.c", "*.cpp"))
    for module in modules:
        source = site / "draftmesh/cython_ext" / f"{module}.pyx"
        print(f"Instrumenting {source.name}", flush=True)
        subprocess.run([sys.executable, "-m", "cython", "-I", site, source], check=True)
        (generated,) = (path for path in map(source.with_suffix, (".c", ".cpp")) if path.exists())
        compiler = "clang" if generated.suffix == ".c" else "clang++"
        library = source.with_suffix(sysconfig.get_config_var("EXT_SUFFIX"))
        subprocess.run([compiler, *FLAGS, "-I", sysconfig.get_path("include"), generated, "-o", library], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fuzz", epilog="Other arguments go to libFuzzer.")
    parser.add_argument("target", choices=INSTRUMENTED)
    parser.add_argument("--cpu-seconds", type=float, default=600, help="how long to fuzz (default: 600)")
    parser.add_argument("--folder", type=Path, help="keeps the build, the inputs and any finding (default: a new one)")
    options, passed_on = parser.parse_known_args()
    atheris = find_spec("atheris")
    if atheris is None or atheris.origin is None or (INSTRUMENTED[options.target] and not shutil.which("clang")):
        sys.exit("Fuzzing needs clang and `pip install atheris`.")

    folder = (options.folder or Path(tempfile.mkdtemp(prefix="draftmesh-fuzz-"))).resolve() / options.target
    (folder / "inputs").mkdir(parents=True, exist_ok=True)
    print(f"Working in {folder}", flush=True)
    build(INSTRUMENTED[options.target], folder / "site")

    atheris_site = Path(atheris.origin).parent.parent
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (folder / "site", REPOSITORY, atheris_site))),
        "LD_PRELOAD": str(atheris_site / "asan_with_fuzzer.so"),
        "PYTHONMALLOC": "malloc",  # Python's own pools would hide small overruns.
        "ASAN_OPTIONS": "detect_leaks=0",  # The interpreter does not free everything.
    }
    arguments = [options.target, str(options.cpu_seconds), str(folder), *passed_on]
    os.execve(sys.executable, [sys.executable, "-m", "fuzz.loop", *arguments], environment)


if __name__ == "__main__":
    main()
