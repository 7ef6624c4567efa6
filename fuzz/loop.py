"""The instrumented process that `python -m fuzz` execs. Each target module defines `seeds`, `mutated` and `check`."""

import os
import random
import sys
import time
from importlib import import_module
from pathlib import Path

import atheris


def main(name: str, cpu_seconds: float, folder: Path, passed_on: list[str]) -> None:
    with atheris.instrument_imports(include=["draftmesh"]):
        target = import_module(f"fuzz.{name}")
    if not Path(import_module("draftmesh").__path__[0]).is_relative_to(folder):
        sys.exit("The installed draftmesh was imported instead of the instrumented copy.")
    for number, seed in enumerate(target.seeds(folder)):
        (folder / "inputs" / f"seed-{number}").write_bytes(seed)
    deadline = time.process_time() + cpu_seconds  # libFuzzer's own limit is in wall time, which a busy machine wastes.
    runs = accepted = 0

    def run(data: bytes) -> None:
        nonlocal runs, accepted
        accepted += target.check(data)
        runs += 1
        if time.process_time() > deadline:
            print(f"No finding in {cpu_seconds:g} s of CPU time: {runs:,} inputs, {accepted:,} accepted.", flush=True)
            os._exit(0)  # libFuzzer reports any other exit as a crash.

    def mutate(data: bytes, max_size: int, seed: int) -> bytes:
        """Uses the target's own mutator for half of the inputs, since random changes nearly always break framing."""
        if seed % 2:
            return atheris.Mutate(data, max_size)
        return target.mutated(data, random.Random(seed), lambda part: atheris.Mutate(part, len(part) + 16))[:max_size]

    inputs = [] if any(not argument.startswith("-") for argument in passed_on) else [str(folder / "inputs")]
    flags = [f"-artifact_prefix={folder}/", "-max_len=16384", *passed_on]
    atheris.Setup([sys.argv[0], *flags, *inputs], run, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:])
