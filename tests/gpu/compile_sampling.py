"""Compiles the sampling kernels for a GPU that need not be there: python -m tests.gpu.compile_sampling 80 90"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from draftmesh.services.worker.runners.cuda import runner, sampling
from draftmesh.services.worker.runners.cuda.edits import apply_edits


def main(*architectures):
    run = triton.JITFunction.run
    triton.JITFunction.run = lambda *args, warmup, **options: print(run(*args, warmup=True, **options).asm["ptx"])
    for architecture in map(int, architectures):
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_target=lambda number=architecture: GPUTarget("cuda", number, 32),
                get_current_device=lambda number=architecture: number,
                get_current_stream=lambda _: 0,
            )
        )
        rules = torch.empty(1, sampling.RULE_WIDTH, dtype=torch.float64)
        sampling.sample_token(torch.empty(1, 128256), rules, torch.empty(1, sampling.RESULT_WIDTH, dtype=torch.int32))
        apply_edits(torch.empty(1, 128256), {0: runner._NO_EDITS}, torch.from_numpy)


if __name__ == "__main__":
    main(*sys.argv[1:])
