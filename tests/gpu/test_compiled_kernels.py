"""What the compiler makes of the kernels at a real model's shapes. This needs no GPU."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks.gpu_shapes import SHAPES

GPUS = {90: (227 * 1024, "wgmma"), 80: (163 * 1024, "mma")}  # A program's shared memory, and the instruction.


def compile_for(architecture, model=json.dumps(SHAPES["llama-3.1-8b"]), rows=(16, 64, 512, 4096)):  # noqa: B008
    arguments = architecture, GPUS[architecture][0], model, *rows
    command = [sys.executable, "-m", "tests.gpu.compile_kernels", *map(str, arguments)]
    lines = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}).splitlines()
    return [json.loads(line) for line in lines]


def test_kernels_fit_the_gpu_and_use_one_kind_of_product():
    with ThreadPoolExecutor() as pool:
        compiled = list(pool.map(compile_for, GPUS))
    for (shared_bytes, instruction), kernels in zip(GPUS.values(), compiled, strict=True):
        names = [kernel["name"] for kernel in kernels]
        assert len(set(names)) == 7
        assert [names.count(name) for name in ("_rotate_and_store", "_attend_splits", "_merge_splits")] == [1, 1, 1]
        assert names.count("_add_and_norm") == 2  # With addends and without, but not by the number of rows.
        for kernel in kernels:
            assert kernel["shared_bytes"] <= shared_bytes, kernel
            assert kernel["spilled_bytes"] <= 256, kernel  # A few words, and no accumulator.
            if kernel["name"] in ("_linear", "_attend_splits"):
                assert {(name, shape[-3:]) for name, shape in kernel["products"]} == {(instruction, "k16")}, kernel
                assert kernel["pipelined"], kernel
                assert not kernel["fused"], kernel


def test_packed_weights_take_the_same_kind_of_product():
    with ThreadPoolExecutor() as pool:
        compiled = list(pool.map(lambda architecture: compile_for(architecture, "packed", (16, 4096)), GPUS))
    for (shared_bytes, instruction), kernels in zip(GPUS.values(), compiled, strict=True):
        assert [kernel["name"] for kernel in kernels] == ["_linear", "_linear", "_gather_packed"] * 4
        for kernel in kernels:
            assert (kernel["shared_bytes"] <= shared_bytes, kernel["spilled_bytes"] <= 256, kernel["fused"]) == (
                True,
                True,
                False,
            ), kernel
            assert {(name, shape[-3:]) for name, shape in kernel["products"]} <= {(instruction, "k16")}, kernel
